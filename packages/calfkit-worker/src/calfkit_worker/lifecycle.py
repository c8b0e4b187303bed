"""Hooks and resources, which nodes and workers declare in the same way."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from calfkit_core.exceptions import LifecycleConfigError
from calfkit_core.faults import report_exception
from calfkit_worker.user_code import accepts, is_failure, log_failure

if TYPE_CHECKING:
    from faststream.kafka import KafkaBroker

HookT = TypeVar("HookT", bound=Callable[..., Any])
OwnerT = TypeVar("OwnerT", default=Any, covariant=True)

_FINISHED = object()


@dataclass(frozen=True)
class LifecycleContext(Generic[OwnerT]):
    """For `on_startup` and `after_shutdown`, which may write to `resources`."""

    owner: OwnerT
    resources: MutableMapping[str, Any]


@dataclass(frozen=True)
class ResourceSetupContext(Generic[OwnerT]):
    """For the body of a `@resource`. It sees the resources that were set up before it."""

    owner: OwnerT
    resources: Mapping[str, Any]


@dataclass(frozen=True)
class ServingContext(Generic[OwnerT]):
    """For `after_startup` and `on_shutdown`, which run while the nodes are serving."""

    owner: OwnerT
    resources: Mapping[str, Any]
    _broker: "KafkaBroker | None" = field(default=None, repr=False)

    @property
    def broker(self) -> "KafkaBroker":
        """A connected FastStream broker, for your own topics."""
        if self._broker is None:
            raise LifecycleConfigError("ctx.broker needs Kafka, and this mesh is in memory.")
        return self._broker


@dataclass(frozen=True)
class _Resource:
    key: str
    setup: Callable[..., Any]


class Lifecycle:
    """The decorators. Hooks may be sync or async, and run on the event loop in the order given."""

    def __init__(self) -> None:
        self.__calfkit_hooks__: dict[str, list[Callable[..., Any] | _Resource]] = {}

    def on_startup(self, hook: HookT) -> HookT:
        """Run before the nodes serve. These hooks and resources start in the order declared."""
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
            steps = self.__calfkit_hooks__.setdefault("on_startup", [])
            if any(isinstance(step, _Resource) and step.key == key for step in steps):
                raise LifecycleConfigError(f"Resource {key!r} is declared twice. Rename one.")
            steps.append(_Resource(key, _checked(setup)))
            return setup

        return register

    def _add_hook(self, phase: str, hook: HookT) -> HookT:
        if inspect.isasyncgenfunction(hook) or inspect.isgeneratorfunction(hook):
            raise LifecycleConfigError(f"An {phase} hook cannot yield. Use @x.resource('key').")
        self.__calfkit_hooks__.setdefault(phase, []).append(_checked(hook))
        return hook


def has_serving_hooks(owner: Lifecycle) -> bool:
    return "after_startup" in owner.__calfkit_hooks__ or "on_shutdown" in owner.__calfkit_hooks__


def resources_of(
    owner: Lifecycle, resources: MutableMapping[str, Any]
) -> AbstractAsyncContextManager[None]:
    """Fill `resources`, between `on_startup` and `after_shutdown`."""
    return _bracket(owner, "on_startup", "after_shutdown", LifecycleContext(owner, resources))


def serving(
    owner: Lifecycle, resources: Mapping[str, Any], broker: "KafkaBroker | None"
) -> AbstractAsyncContextManager[None]:
    ctx = ServingContext(owner, MappingProxyType(resources), broker)
    return _bracket(owner, "after_startup", "on_shutdown", ctx)


@asynccontextmanager
async def _bracket(owner: Lifecycle, first: str, last: str, ctx: Any) -> AsyncIterator[None]:
    steps = owner.__calfkit_hooks__.get(first, [])
    # If the very first step fails, nothing was opened that the closing hooks could close.
    begun = not steps
    try:
        async with AsyncExitStack() as stack:
            for step in steps:
                if isinstance(step, _Resource):
                    ctx.resources[step.key] = await _open(step, ctx, stack)
                else:
                    await _call(step, ctx)
                begun = True
            yield
    finally:
        for hook in owner.__calfkit_hooks__.get(last, ()) if begun else ():
            await _quietly(f"An {last} hook", _call, hook, ctx)


async def _open(resource: _Resource, outer: LifecycleContext, stack: AsyncExitStack) -> Any:
    key = resource.key
    generator = resource.setup(ResourceSetupContext(outer.owner, MappingProxyType(outer.resources)))

    async def advance() -> Any:
        if inspect.isasyncgen(generator):
            return await anext(generator, _FINISHED)
        return next(generator, _FINISHED)

    # An error is never thrown in at the yield, where it would skip the code after it.
    async def finish() -> None:
        if await advance() is not _FINISHED:
            if inspect.isasyncgen(generator):
                await generator.aclose()
            else:
                generator.close()
            raise LifecycleConfigError(f"Resource {key!r} yielded twice. Yield it once.")

    try:
        value = await advance()
    except Exception as error:
        error.add_note(f"While setting up the resource {key!r}.")
        raise
    if value is _FINISHED:
        raise LifecycleConfigError(f"Resource {key!r} ended without yielding. Yield it once.")
    stack.push_async_callback(_quietly, f"The resource {key!r}", finish)
    return value


async def _call(hook: Callable[..., Any], ctx: object) -> None:
    if inspect.isawaitable(result := hook(ctx)):
        await result


async def _quietly(what: str, step: Callable[..., Any], *args: object) -> None:
    try:
        await step(*args)
    except BaseException as error:
        if not is_failure(error):
            raise
        log_failure(f"{what} failed during shutdown, which goes on", error, report_exception(error))


def _checked(hook: HookT) -> HookT:
    if not accepts(hook, 1):
        raise LifecycleConfigError(f"{hook!r:.80} must take one argument, its context.")
    return hook
