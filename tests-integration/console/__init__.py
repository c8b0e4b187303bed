"""The web console, in Chromium."""
