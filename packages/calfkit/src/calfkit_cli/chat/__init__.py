"""`ck chat` and `ck call`: talking to an agent."""
