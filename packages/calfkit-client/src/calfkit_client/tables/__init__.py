"""The compacted topics that every process may read: who is online, and what awaits approval."""
