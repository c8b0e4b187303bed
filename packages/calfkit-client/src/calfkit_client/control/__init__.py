"""What operators and people do to runs, and what they are shown."""
