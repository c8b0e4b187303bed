"""Nodes that are neither agents nor tools."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic

from pydantic import ValidationError
from pydantic_core import to_json
from typing_extensions import TypeVar

from calfkit_core.content.parts import adapter_for, explain
from calfkit_core.exceptions import RegistryConfigError, fault
from calfkit_core.faults import FaultTypes
from calfkit_core.limits import check_flag
from calfkit_worker.contract.actions import Next
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.node import Node
from calfkit_worker.lifecycle import HookT
from calfkit_worker.nodes.definition import BaseNodeDef, Seams
from calfkit_worker.user_code import accepts, call_user

OutputT = TypeVar("OutputT", default=Any)

_ROUTE = re.compile(r"([^.*\s]+\.)*([^.*\s]+|\*)")
_MARK = "_calfkit_routes"


def handler(route: str, *, schema: Any = None) -> Callable[[HookT], HookT]:
    """Give a `NodeDef` method the calls on `route`: `"order.paid"`, `"order.*"` or `"*"`.

    The method takes `(self, ctx)`, or with `schema` `(self, ctx, payload)`. A body that does not
    fit the schema goes on to the next route.
    """
    if not isinstance(route, str) or not _ROUTE.fullmatch(route):
        raise RegistryConfigError(
            f"{route!r:.80} is not a route. Use words joined by dots, with '*' only as the last."
        )
    if schema is not None:
        adapter_for(schema)  # An unusable type fails here, not on the first call.

    def mark(method: HookT) -> HookT:
        arguments = ["self", "ctx"] if schema is None else ["self", "ctx", "payload"]
        if not accepts(method, len(arguments)):
            raise RegistryConfigError(
                f"The handler of {route!r} must take ({', '.join(arguments)})."
            )
        setattr(method, _MARK, [*getattr(method, _MARK, ()), (route, schema)])
        return method

    return mark


class NodeDef(BaseNodeDef, Generic[OutputT]):
    """A custom node. Override `run()`, or add `@handler` methods.

    When its calls have ended, the same route runs again, with `ctx.callee_results` filled in.
    Keep what it must remember in `ctx.state`, since it may run on another replica.
    """

    _routes: ClassVar[dict[str, tuple[str, Any]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in vars(cls).items():
            private = name.startswith("_") and not name.startswith("__")
            if private and callable(member) and hasattr(NodeDef, name):
                raise RegistryConfigError(
                    f"{cls.__name__}.{name} would replace a part of NodeDef. Rename it."
                )
        cls._routes = {}
        for parent in reversed(cls.__mro__):
            own: dict[str, tuple[str, Any]] = {}
            for name, member in vars(parent).items():
                for route, schema in getattr(member, _MARK, ()):
                    if route in own:
                        raise RegistryConfigError(
                            f"{parent.__name__} has two handlers for {route!r}. Remove one."
                        )
                    own[route] = name, schema
            # A method that is decorated anew gives up the routes that it inherited.
            anew = {name for name, _ in own.values()}
            cls._routes = {r: held for r, held in cls._routes.items() if held[0] not in anew} | own

    def __init__(
        self,
        *,
        node_id: str,
        subscribe_topics: str | Iterable[str] | None,
        publish_topic: str | None = None,
        ordered: bool = True,
        before_node: Seams = None,
        after_node: Seams = None,
        on_node_error: Seams = None,
        on_callee_error: Seams = None,
    ) -> None:
        super().__init__(node_id, subscribe_topics, publish_topic)
        self._define(
            _CustomNode(self, self._routes, ordered=ordered),
            before_node=before_node,
            after_node=after_node,
            on_node_error=on_node_error,
            on_callee_error=on_callee_error,
        )

    async def run(self, ctx: SeamContext) -> Any:
        """Handle a call that no `@handler` took. Return the output, or an action."""
        return Next()


class _CustomNode(Node):
    kind = "node"
    definition: NodeDef

    def __init__(
        self, definition: NodeDef, routes: Mapping[str, tuple[str, Any]], *, ordered: bool
    ) -> None:
        super().__init__(definition)
        self.ordered = check_flag("ordered", ordered)
        self._routes = routes

    async def body(self, ctx: SeamContext) -> Any:
        route = step_of(ctx).call.route
        reason = "has no handler that takes it"
        for name, schema in (self._routes[p] for p in _patterns(route) if p in self._routes):
            arguments: list[Any] = [ctx]
            if schema is not None:
                try:
                    arguments.append(adapter_for(schema).validate_json(to_json(ctx.payload)))
                except ValidationError as error:
                    reason = f"found its body invalid ({explain(error)})"
                    continue
            result = await call_user(getattr(self.definition, name), *arguments)
            if not isinstance(result, Next):
                return result
        result = await call_user(self.definition.run, ctx)
        if isinstance(result, Next) and ctx.awaiting_reply:
            message = f"The call has the route {route!r}, and {self.name!r} {reason}."
            raise fault(FaultTypes.DELIVERY_REJECTED, message, route=route)
        return result


def _patterns(route: str | None) -> Iterator[str]:
    """Yield the patterns that match a route, the most particular first."""
    if route and not route.endswith("*"):
        yield route
    words = (route or "").split(".", 64)
    for length in range(len(words) - 1, -1, -1):
        yield ".".join([*words[:length], "*"])
