"""Readers of partitions and of tables."""
