"""What is stored in Kafka: messages, table rows, events, and the topics' names."""
