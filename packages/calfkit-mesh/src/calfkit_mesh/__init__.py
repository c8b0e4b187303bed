"""A local Kafka-compatible broker for developing with Calfkit."""

from calfkit_mesh.locator import BrokerError, find_broker

__all__ = ["BrokerError", "find_broker"]
