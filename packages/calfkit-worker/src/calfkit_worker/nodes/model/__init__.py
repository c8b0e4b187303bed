"""One request to a model: what it is shown, and how its turn ended."""
