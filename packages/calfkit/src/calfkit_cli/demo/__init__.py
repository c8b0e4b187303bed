"""`ck demo`: a run that survives a crash, or a shop to try the console on."""
