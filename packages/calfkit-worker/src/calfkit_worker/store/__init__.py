"""What a partition's owner remembers: its journal in Kafka, and a local cache of it."""
