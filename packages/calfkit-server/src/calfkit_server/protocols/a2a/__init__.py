"""A2A, which other frameworks' agents speak. Only `routes` may be imported without its SDK."""
