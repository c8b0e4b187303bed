"""What goes with a real broker: Tansu, Kafka's jars, failing links and other clients."""
