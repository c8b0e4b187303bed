"""The commands that look at a mesh, and act on its runs and topics."""
