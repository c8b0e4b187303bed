"""Serve a Calfkit mesh over HTTP."""
