"""`ck demo`: a run that survives a crash."""
