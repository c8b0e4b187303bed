"""Agents and tools that several tests serve, with what drives them."""
