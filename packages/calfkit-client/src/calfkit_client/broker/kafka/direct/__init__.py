"""Writes and fetches, which go straight to one broker."""
