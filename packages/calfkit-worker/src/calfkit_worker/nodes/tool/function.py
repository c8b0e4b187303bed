"""Runs a function for each call to its tool."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from pydantic import ValidationError
from pydantic_ai import BinaryContent, ModelRetry, Tool
from pydantic_ai.exceptions import ToolFailed
from pydantic_core import to_json

from calfkit_core.content.parts import (
    FilePart,
    explain,
    invalid_call_part,
    retry_text_part,
    to_parts,
)
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.rows import ToolBinding
from calfkit_core.formats.wire import ToolCallRef
from calfkit_core.limits import check_seconds
from calfkit_worker.contract.context import SeamContext
from calfkit_worker.contract.node import Announce, Definition
from calfkit_worker.nodes.tool.context import tool_context
from calfkit_worker.nodes.tool.host import ToolHost


class FunctionTool(ToolHost):
    kind = "tool"

    def __init__(
        self,
        definition: Definition,
        tool: Tool[Any],
        *,
        timeout: float | None,
        parallel: bool,
        repeat_safe: bool,
        history: bool,
    ) -> None:
        super().__init__(definition)
        self._schema = tool.function_schema
        self.parallel = parallel
        self.repeat_safe = repeat_safe
        self.binding = ToolBinding(
            name=self.name,
            description=tool.description,
            parameters_schema=tool.tool_def.parameters_json_schema,
            topic=self.topics.input,
            timeout=check_seconds("timeout", timeout),
            history=history,
        )

    @asynccontextmanager
    async def hosted(self, announce: Announce) -> AsyncIterator[None]:
        announce([self.binding])
        yield

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return the function's arguments, or raise a `ValueError` that is fit for the model."""
        try:
            validated: dict[str, Any] = self._schema.validator.validate_json(to_json(args))
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        return validated

    async def body(self, ctx: SeamContext) -> Any:
        call: ToolCallRef = ctx.payload
        try:
            arguments = self.validate(call.args)
        except ValueError as error:
            return invalid_call_part(f"The arguments are not valid: {error}")
        tool_ctx: Any = self._schema.takes_ctx and tool_context(ctx, call)
        # An agent times its calls from their sending. A custom node does not know the timeout.
        limit = asyncio.timeout(self.binding.timeout)
        try:
            async with limit:
                return _with_files(await self._schema.call(arguments, tool_ctx))
        except (ModelRetry, ToolFailed) as error:
            return retry_text_part(error.message)
        except TimeoutError:
            if not limit.expired():
                raise
            message = f"{self.name!r} ran past its timeout of {self.binding.timeout:g} s."
            raise fault(FaultTypes.DEADLINE_EXCEEDED, message) from None


def _with_files(result: Any) -> Any:
    """Turn a file, or a list with files in it, into parts. JSON holds anything else."""
    items = result if isinstance(result, list | tuple) else [result]
    if not any(isinstance(item, BinaryContent | FilePart) for item in items):
        return result
    own = (
        FilePart(i.media_type, data=i.data) if isinstance(i, BinaryContent) else i for i in items
    )
    return [part for item in own for part in to_parts(item)]
