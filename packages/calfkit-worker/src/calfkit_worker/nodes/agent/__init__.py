"""Agents: the loop, its tools and peers, and the checks on an answer."""
