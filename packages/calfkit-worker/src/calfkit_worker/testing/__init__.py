"""Runs the real worker with no broker and no key."""
