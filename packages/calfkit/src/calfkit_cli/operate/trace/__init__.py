"""`ck trace`: one run, drawn as a tree."""
