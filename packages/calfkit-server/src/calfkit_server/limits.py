"""The server's limits. `docs/limits.md` explains them."""

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_BODY_VALUES = 1_000_000
MAX_OPEN_STREAMS = 10_000
MAX_STREAMS_PER_CALLER = 2_500
MAX_ID_CHARS = 200
MAX_LISTED_RUNS = 1000
BROKER_PATIENCE = 10.0
"""How long a request waits for one answer of the broker's before it is a 503."""
KEEP_ALIVE_EVERY = 15.0
