"""Brings the records of subscribed topics to the nodes that asked for them."""
