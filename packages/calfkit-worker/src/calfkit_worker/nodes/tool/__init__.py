"""Functions as nodes."""
