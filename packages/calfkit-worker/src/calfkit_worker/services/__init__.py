"""What the nodes of one worker share: sending, topics, the index, heartbeats and tables."""
