"""What a tool is told of its call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_ai import RunContext, RunUsage


@dataclass(kw_only=True, repr=False)
class ToolContext(RunContext[dict[str, Any]]):
    """A tool's optional first parameter, which the model does not see.

    `idempotency_key` is the same on every delivery of one call. `messages` is empty unless the
    tool has `history=True`. Every field has a default, so a test can make one.
    """

    deps: Mapping[str, Any] = field(default_factory=dict)  # type: ignore[assignment]
    model: Any = None
    usage: RunUsage = field(default_factory=RunUsage)
    resources: Mapping[str, Any] = field(default_factory=dict)
    correlation_id: str = ""
    agent_name: str | None = None
    idempotency_key: str = ""
    _make_token: Callable[[], str] = field(default=str, repr=False)

    @cached_property
    def completion_token(self) -> str:
        """Lets `client.complete()` answer this call, once the tool has raised `CallDeferred`."""
        return self._make_token()
