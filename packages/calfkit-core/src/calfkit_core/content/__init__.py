"""What a run carries: the parts of an output, a history, and the state around it."""
