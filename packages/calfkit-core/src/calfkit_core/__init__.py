"""Calfkit's wire formats, faults, events and permission policies."""
