"""Policies that decide whether a tool may run."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.limits import check_seconds
from calfkit_core.logs import get_logger

logger = get_logger("permissions")

Approver: TypeAlias = Callable[[PermissionRequest, float | None], Awaitable[Allow | Deny]]
_approver: ContextVar[Approver | None] = ContextVar("calfkit_approver", default=None)
_context: ContextVar[Callable[[], Any]] = ContextVar("calfkit_context", default=lambda: None)


class PermissionPolicy(Protocol):
    """Decides one tool use, as `decide(request)` or, with the seam context, `(request, ctx)`."""

    async def decide(
        self, request: PermissionRequest, *args: Any, **kwargs: Any
    ) -> Allow | Deny: ...


@dataclass(frozen=True)
class AllowAll:
    """Allow every tool use."""

    async def decide(self, request: PermissionRequest, ctx: Any = None) -> Allow | Deny:
        return Allow()


@dataclass(frozen=True)
class DenyAll:
    """Deny every tool use."""

    async def decide(self, request: PermissionRequest, ctx: Any = None) -> Allow | Deny:
        return Deny(f"The tool {request.tool!r} is not permitted.")


class ToolAllowlist:
    """Allow the named tools, and leave the others to `fallback`, which denies by default."""

    def __init__(self, tools: Iterable[str], fallback: PermissionPolicy | None = None) -> None:
        self._tools = frozenset([tools] if isinstance(tools, str) else tools)
        for name in self._tools:
            if not isinstance(name, str):
                raise TypeError(f"ToolAllowlist takes the names of tools, not {name!r:.80}.")
        self._fallback = DenyAll() if fallback is None else check_policy(fallback)

    async def decide(self, request: PermissionRequest, ctx: Any = None) -> Allow | Deny:
        context = _context.get() if ctx is None else lambda: ctx
        return await _consult(self.policy_for(request.tool), request, context)

    def policy_for(self, tool: str) -> PermissionPolicy:
        """Return the policy that decides the calls to one tool."""
        return AllowAll() if tool in self._tools else self._fallback


@dataclass(frozen=True)
class Interactive:
    """Wait for a person to answer through `client.approvals`. Deny after `timeout` seconds."""

    timeout: float | None = None

    def __post_init__(self) -> None:
        check_seconds("timeout", self.timeout)

    async def decide(self, request: PermissionRequest, ctx: Any = None) -> Allow | Deny:
        approver = _approver.get()
        if approver is None:
            return Deny("Nobody can be asked: Interactive() works only on a node in a Worker.")
        return await approver(request, self.timeout)


@contextmanager
def approvals_through(approver: Approver, context: Callable[[], Any]) -> Iterator[None]:
    """Tell each policy, however deep in another it sits, how to reach a person and the run."""
    token, context_token = _approver.set(approver), _context.set(context)
    try:
        yield
    finally:
        _approver.reset(token)
        _context.reset(context_token)


def check_policy(policy: PermissionPolicy) -> PermissionPolicy:
    if isinstance(policy, type) or not callable(getattr(policy, "decide", None)):
        raise TypeError(
            f"{policy!r} is not a permission policy. Pass an object with an async "
            "decide(request) method, such as DenyAll() or Interactive()."
        )
    return policy


def reads_arguments(policy: PermissionPolicy | None, tool: str) -> bool:
    """Whether a call's arguments may sway the policy. A subclass may decide in any way."""
    while type(policy) is ToolAllowlist:
        policy = policy.policy_for(tool)
    return policy is not None and type(policy) not in (AllowAll, DenyAll)


async def decide(policy: PermissionPolicy, request: PermissionRequest) -> Allow | Deny:
    """Ask `policy`. Anything but an explicit `Allow` denies."""
    try:
        decision: object = await _consult(policy, request, _context.get())
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        logger.exception("The permission policy raised on %r, which denies it.", request.tool)
        return Deny(f"The permission policy failed with {type(error).__name__}.")
    if isinstance(decision, Allow | Deny):
        return decision
    return Deny(f"The permission policy returned {type(decision).__name__}, not Allow or Deny.")


def _consult(
    policy: PermissionPolicy, request: PermissionRequest, context: Callable[[], Any]
) -> Awaitable[Allow | Deny]:
    """A context is a copy of the run's state, so it is made only for a policy that takes one."""
    second = None
    if type(policy) not in (AllowAll, DenyAll, ToolAllowlist, Interactive):
        with suppress(ValueError, TypeError, IndexError):
            second = list(inspect.signature(policy.decide).parameters.values())[1]
    if second and second.name == "ctx" and second.kind is second.KEYWORD_ONLY:
        return policy.decide(request, ctx=context())
    if (
        second
        and second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
        and (second.default is second.empty or second.name == "ctx")
    ):
        return policy.decide(request, context())
    return policy.decide(request)
