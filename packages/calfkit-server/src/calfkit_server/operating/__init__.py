"""What an operator sees of the whole mesh, and the list of runs."""
