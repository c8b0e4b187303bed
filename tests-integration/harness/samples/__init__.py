"""Values to feed the code with: stored formats, damage to them, and random output types."""
