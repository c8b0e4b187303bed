"""Our side of the Agent Client Protocol. Only this package imports the `acp` extra."""
