"""The `ck` command."""
