"""Model clients and coding-agent backends for Calfkit."""
