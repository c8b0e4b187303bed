"""Measures speed and memory. Run it with `nox -s bench`."""
