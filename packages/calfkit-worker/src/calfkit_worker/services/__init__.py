"""What the nodes of one worker share: sending, heartbeats, cancels and approvals."""
