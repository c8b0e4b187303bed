"""Frames, their entries, and what follows from them. Nothing here does I/O."""
