"""Bounds what runs at once, and what waits in memory."""
