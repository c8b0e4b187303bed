"""Serving the mesh over HTTP."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_server.app import create_app
    from calfkit_server.callers import Caller
else:
    __getattr__, __dir__ = lazy_exports(
        __name__, {"calfkit_server.app": "create_app", "calfkit_server.callers": "Caller"}
    )

__all__ = ["Caller", "create_app"]
