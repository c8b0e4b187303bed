"""`ck serve`: the mesh over HTTP."""
