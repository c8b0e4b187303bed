"""The web console: static files, which use only the server's API."""

from calfkit_server.console.files import routes

__all__ = ["routes"]
