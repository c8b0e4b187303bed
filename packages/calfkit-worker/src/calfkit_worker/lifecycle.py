"""Hooks and resources, which nodes and workers declare in the same way."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from calfkit_core.exceptions import LifecycleConfigError
from calfkit_core.logs import get_logger

if TYPE_CHECKING:
    from faststream.kafka import KafkaBroker

logger = get_logger("worker")

HookT = TypeVar("HookT", bound=Callable[..., Any])


@dataclass(frozen=True)
class LifecycleContext:
    """For `on_startup` and `after_shutdown`, which may write to `resources`."""

    owner: Any
    resources: MutableMapping[str, Any]


@dataclass(frozen=True)
class ResourceSetupContext:
    """For the body of a `@resource`. It sees the resources that were set up before it."""

    owner: Any
    resources: Mapping[str, Any]


@dataclass(frozen=True)
class ServingContext:
    """For `after_startup` and `on_shutdown`, which run while the nodes are serving."""

    owner: Any
    resources: Mapping[str, Any]
    _broker: "KafkaBroker | None" = field(default=None, repr=False)

    @property
    def broker(self) -> "KafkaBroker":
        """A connected FastStream broker, for your own topics."""
        if self._broker is None:
            raise LifecycleConfigError("ctx.broker needs Kafka, and this mesh is in memory.")
        return self._broker


class Lifecycle:
    """The decorators. Hooks may be sync or async, and run on the event loop in the order given."""

    def __init__(self) -> None:
        self._hooks: dict[str, list[Callable[..., Any]]] = {}
        self._resources: dict[str, Callable[..., Any]] = {}

    def on_startup(self, hook: HookT) -> HookT:
        """Run first of all, before resources are set up."""
        return self._add_hook("on_startup", hook)

    def after_startup(self, hook: HookT) -> HookT:
        """Run once the nodes are serving."""
        return self._add_hook("after_startup", hook)

    def on_shutdown(self, hook: HookT) -> HookT:
        """Run before the nodes stop serving."""
        return self._add_hook("on_shutdown", hook)

    def after_shutdown(self, hook: HookT) -> HookT:
        """Run last of all, after resources are closed."""
        return self._add_hook("after_shutdown", hook)

    def resource(self, key: str) -> Callable[[HookT], HookT]:
        """Keep what a generator yields as `ctx.resources[key]`, and finish it on shutdown."""
        if not isinstance(key, str) or not key:
            raise LifecycleConfigError('A resource needs a key: write @x.resource("key").')

        def register(setup: HookT) -> HookT:
            if not (inspect.isasyncgenfunction(setup) or inspect.isgeneratorfunction(setup)):
                raise LifecycleConfigError(f"Resource {key!r} must be a generator: yield it once.")
            if key in self._resources:
                raise LifecycleConfigError(f"Resource {key!r} is declared twice. Rename one.")
            self._resources[key] = _checked(setup)
            return setup

        return register

    def _add_hook(self, phase: str, hook: HookT) -> HookT:
        if inspect.isasyncgenfunction(hook) or inspect.isgeneratorfunction(hook):
            raise LifecycleConfigError(f"An {phase} hook cannot yield. Use @x.resource('key').")
        self._hooks.setdefault(phase, []).append(_checked(hook))
        return hook


def has_serving_hooks(owner: Lifecycle) -> bool:
    return "after_startup" in owner._hooks or "on_shutdown" in owner._hooks


@asynccontextmanager
async def resources_of(
    owner: Lifecycle, resources: MutableMapping[str, Any]
) -> AsyncIterator[None]:
    """Fill `resources`, between `on_startup` and `after_shutdown`."""
    outer = LifecycleContext(owner, resources)
    async with _bracket(owner, "on_startup", "after_shutdown", outer), AsyncExitStack() as stack:
        for key, setup in owner._resources.items():
            opened = _opened(key, setup, ResourceSetupContext(owner, MappingProxyType(resources)))
            resources[key] = await opened.__aenter__()
            # Not as a `with`: an error thrown in at the yield would skip the code after it.
            stack.push_async_callback(_quietly, key, opened.__aexit__, None, None, None)
        yield


@asynccontextmanager
async def serving(
    owner: Lifecycle, resources: Mapping[str, Any], broker: "KafkaBroker | None"
) -> AsyncIterator[None]:
    ctx = ServingContext(owner, MappingProxyType(resources), broker)
    async with _bracket(owner, "after_startup", "on_shutdown", ctx):
        yield


@asynccontextmanager
async def _bracket(owner: Lifecycle, first: str, last: str, ctx: object) -> AsyncIterator[None]:
    for hook in owner._hooks.get(first, ()):
        await _call(hook, ctx)
    try:
        yield
    finally:
        for hook in owner._hooks.get(last, ()):
            await _quietly(last, _call, hook, ctx)


@asynccontextmanager
async def _opened(key: str, setup: Callable[..., Any], ctx: object) -> AsyncIterator[Any]:
    async with AsyncExitStack() as stack:
        try:
            if inspect.isasyncgenfunction(setup):
                value = await stack.enter_async_context(asynccontextmanager(setup)(ctx))
            else:
                value = stack.enter_context(contextmanager(setup)(ctx))
        except Exception as error:
            error.add_note(f"While setting up the resource {key!r}.")
            raise
        yield value


async def _call(hook: Callable[..., Any], ctx: object) -> None:
    if inspect.isawaitable(result := hook(ctx)):
        await result


async def _quietly(what: str, step: Callable[..., Any], *args: object) -> None:
    try:
        await step(*args)
    except Exception:
        logger.exception("%r failed during shutdown, which goes on.", what)


def _checked(hook: HookT) -> HookT:
    try:
        inspect.signature(hook).bind(None)
    except TypeError:
        raise LifecycleConfigError(f"{hook!r} must take one argument, its context.") from None
    return hook
