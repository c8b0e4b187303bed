"""The state machine of a frame: an input gives an entry and messages. It touches no broker."""
