"""Call Calfkit agents over Kafka."""
