"""`ck run`: serving nodes."""
