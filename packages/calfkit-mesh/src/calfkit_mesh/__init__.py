"""A local Kafka-compatible broker for developing with Calfkit."""
