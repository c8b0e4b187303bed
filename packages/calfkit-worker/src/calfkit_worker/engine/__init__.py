"""The state machine of a frame. It does no I/O: one input gives an entry and messages to send."""
