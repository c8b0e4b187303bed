"""Wakes the frames that wait: for a time, a person, a key, a lost call or a cancel."""
