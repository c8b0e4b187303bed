"""`ck dev`: a local broker, and the workers on it."""
