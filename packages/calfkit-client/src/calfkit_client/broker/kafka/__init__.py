"""The transport on real Kafka brokers, through aiokafka and ktables."""
