"""Owns a node's partitions, and takes each input through its frame: decide, journal, send."""
