"""One run as a tree of its steps, for `ck trace` and the server."""
