"""What users write. A node takes a context and returns an action, and knows nothing of Kafka."""
