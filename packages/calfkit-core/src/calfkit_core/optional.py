"""Imports that wait for first use, and say what to install when they fail."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

_DISTRIBUTIONS = {
    "a2a": "calfkit[a2a]",
    "acp": "calfkit[acp]",
    "calfkit_client": "calfkit-client",
    "calfkit_mcp": "calfkit-mcp",
    "calfkit_providers": "calfkit-providers",
    "calfkit_server": "calfkit[server]",
    "calfkit_worker": "calfkit-worker",
    "cramjam": "calfkit-client[codecs]",
    "faststream": "faststream[kafka]",
    "pydantic_ai": "pydantic-ai-slim",
}


def require(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        distribution = _DISTRIBUTIONS.get((error.name or "").partition(".")[0])
        if distribution is None:
            raise
        advice = f"Install {distribution!r}"
        if distribution.startswith("calfkit"):
            advice += " from the checkout or wheels that calfkit-core came from"
        raise ModuleNotFoundError(
            f"{purpose} needs a package that is missing. {advice}.", name=error.name
        ) from error


def lazy_exports(
    facade: str, sources: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Build `__getattr__` and `__dir__` from the names that each module supplies."""
    homes = {name: module for module, names in sources.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {facade!r} has no attribute {name!r}")
        value = getattr(require(homes[name], f"{facade}.{name}"), name)
        setattr(sys.modules[facade], name, value)
        return value

    return load, lambda: sorted(homes)
