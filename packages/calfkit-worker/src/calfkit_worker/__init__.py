"""Host Calfkit agents, tools and consumers as durable services."""
