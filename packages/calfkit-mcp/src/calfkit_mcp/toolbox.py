"""An MCP server's tools as a node."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mcp.types import Tool

from calfkit_core.content.parts import ContentPart
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.wire import CallMessage, ToolCallRef
from calfkit_core.limits import check_tool_name
from calfkit_core.retry import Retry, check_retry
from calfkit_mcp.bindings import SEPARATOR, bindings_of
from calfkit_mcp.link import CallFailedError, Link
from calfkit_mcp.parameters import (
    ServerParameters,
    StdioServerParameters,
    StreamableHttpParameters,
)
from calfkit_mcp.results import parts_of
from calfkit_mcp.schemas import flattened
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.node import Announce, Definition
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.nodes.tool.arguments import difference
from calfkit_worker.nodes.tool.host import (
    ToolHost,
    hints_allow_repeat,
    invalid_arguments,
    not_as_permitted,
)
from calfkit_worker.nodes.tool.schema_check import SchemaCheck


class MCPToolboxNode(BaseNodeDef):
    """Hosts the tools of one MCP server. Models see each as `<name>__<tool>`.

    Only the worker that hosts the node connects to the server. An agent selects it by name, with
    `Toolboxes(name)`, or by having the node in its `tools`.

    Args:
        repeat_safe: If false, a call that a crash cut short fails as `DELIVERY_INTERRUPTED`
            instead of running again. Default: true, but for tools that the server says are
            neither idempotent nor read-only.
        retry: How to repeat a call that the server turned away or never got. Default: it fails.
    """

    def __init__(
        self,
        name: str,
        connection_params: StdioServerParameters | StreamableHttpParameters,
        *,
        repeat_safe: bool | None = None,
        retry: Retry | None = None,
    ) -> None:
        if SEPARATOR in check_tool_name(name) + "_":
            raise ValueError(
                f"A toolbox's name cannot hold {SEPARATOR!r} or end in '_', as {name!r} does: "
                "its tools could get the names of another's. Use single underscores within it."
            )
        if not isinstance(connection_params, ServerParameters):
            given = type(connection_params)
            raise TypeError(
                "connection_params is a StdioServerParameters or a StreamableHttpParameters from "
                f"calfkit.mcp, not a {given.__module__}.{given.__name__}."
            )
        super().__init__(name)
        node = _Toolbox(self, connection_params, repeat_safe)
        node.retry = check_retry(retry)
        self._define(node)
        self.subscribe_topics = [node.topics.input]


class _Toolbox(ToolHost):
    kind = "toolbox"

    def __init__(
        self, definition: Definition, parameters: ServerParameters, repeat_safe: bool | None
    ) -> None:
        super().__init__(definition)
        self.repeat_safe = repeat_safe is None or repeat_safe
        self._goes_by_hints = repeat_safe is None
        self._parameters = parameters
        self._tools: dict[str, Tool] = {}
        """As the server last listed them, even if it is down now."""

    @asynccontextmanager
    async def hosted(self, announce: Announce) -> AsyncIterator[Link]:
        def on_tools(tools: list[Tool] | None) -> None:
            if tools is not None:
                self._tools = {tool.name: tool for tool in reversed(tools)}
            announce(None if tools is None else bindings_of(self.name, self.topics.input, tools))

        async with Link(self.name, self._parameters, on_tools).connected() as link:
            yield link

    def outage(self, hosted: Link) -> str | None:
        return hosted.outage

    def is_repeat_safe(self, call: CallMessage) -> bool:
        name = call.body.get("name") if isinstance(call.body, dict) else None
        tool = self._tools.get(name) if isinstance(name, str) else None
        if self._goes_by_hints and (hints := tool and tool.annotations):
            idempotent, read_only = hints.idempotent_hint, hints.read_only_hint
            return hints_allow_repeat(idempotent=idempotent, read_only=read_only)
        return self.repeat_safe

    async def body(self, ctx: SeamContext) -> list[ContentPart]:
        call: ToolCallRef = ctx.payload
        if call.checked and (tool := self._tools.get(call.name)):
            # The server may have changed while the call waited for a person.
            schema = SchemaCheck(flattened(tool.input_schema)[0])
            try:
                if found := difference(schema.read(call.args), call.shown_args, schema):
                    return [not_as_permitted(found)]
            except ValueError as error:
                return [invalid_arguments(error)]
        link: Link = step_of(ctx).services.hosted
        return parts_of(await link.call(call.name, call.args), link.secrets)

    def describe(self, error: BaseException) -> ErrorReport:
        return error.report if isinstance(error, CallFailedError) else super().describe(error)
