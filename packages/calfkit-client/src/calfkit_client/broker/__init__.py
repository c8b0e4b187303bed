"""Talking to a broker: the transport, its topics, and compacted topics as tables."""
