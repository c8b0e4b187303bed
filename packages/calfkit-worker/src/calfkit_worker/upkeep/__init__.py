"""Looks after a running worker: its topics, its progress and the nodes that it waits for."""
