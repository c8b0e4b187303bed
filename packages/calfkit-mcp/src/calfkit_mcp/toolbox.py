"""An MCP server's tools as a node."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mcp.types import Tool

from calfkit_core.content.parts import ContentPart
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.wire import ToolCallRef
from calfkit_core.limits import check_tool_name
from calfkit_mcp.bindings import SEPARATOR, bindings_of
from calfkit_mcp.link import CallFailedError, Link
from calfkit_mcp.parameters import (
    ServerParameters,
    StdioServerParameters,
    StreamableHttpParameters,
)
from calfkit_mcp.results import parts_of
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.node import Announce, Definition
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.nodes.tool.host import ToolHost


class MCPToolboxNode(BaseNodeDef):
    """Hosts the tools of one MCP server. Models see each as `<name>__<tool>`.

    Only the worker that hosts the node connects to the server. An agent selects it by name, with
    `Toolboxes(name)`, or by having the node in its `tools`.
    """

    def __init__(
        self, name: str, connection_params: StdioServerParameters | StreamableHttpParameters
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
        node = _Toolbox(self, connection_params)
        self._define(node)
        self.subscribe_topics = [node.topics.input]


class _Toolbox(ToolHost):
    kind = "toolbox"

    def __init__(self, definition: Definition, parameters: ServerParameters) -> None:
        super().__init__(definition)
        self._parameters = parameters

    @asynccontextmanager
    async def hosted(self, announce: Announce) -> AsyncIterator[Link]:
        def on_tools(tools: list[Tool] | None) -> None:
            announce(None if tools is None else bindings_of(self.name, self.topics.input, tools))

        async with Link(self.name, self._parameters, on_tools).connected() as link:
            yield link

    async def body(self, ctx: SeamContext) -> list[ContentPart]:
        call: ToolCallRef = ctx.payload
        link: Link = step_of(ctx).services.hosted
        return parts_of(await link.call(call.name, call.args), link.secrets)

    def describe(self, error: BaseException) -> ErrorReport:
        return error.report if isinstance(error, CallFailedError) else super().describe(error)
