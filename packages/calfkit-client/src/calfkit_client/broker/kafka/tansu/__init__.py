"""What the bundled broker needs, and Apache Kafka does not."""
