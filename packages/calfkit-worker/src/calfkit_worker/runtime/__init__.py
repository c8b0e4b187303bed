"""The I/O around the engine: partitions, scheduling, the journal, offsets, timers, heartbeats."""
