"""The compacted topics that processes share: heartbeats, approvals, placement and token keys."""
