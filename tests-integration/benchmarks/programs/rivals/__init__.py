"""The same agent on other runtimes, and on none."""
