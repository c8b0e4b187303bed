"""Reads the run index, and the records that it leads to."""
