"""The connections over which a worker's model requests go."""
