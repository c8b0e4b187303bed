"""The mesh as one caller may use it. Nothing here knows of HTTP, but for its statuses."""
