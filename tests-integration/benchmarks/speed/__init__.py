"""How long a run takes, and how many a worker serves."""
