"""Runs a function for each call to its tool."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, Tool
from pydantic_ai.exceptions import ToolFailed

from calfkit_core.content.parts import retry_text_part
from calfkit_core.exceptions import NodeFaultError, fault
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.rows import ToolBinding
from calfkit_core.formats.wire import ToolCallRef
from calfkit_core.limits import check_seconds
from calfkit_core.retry import Retry, check_retry
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.deferring import deferral_of, token_of
from calfkit_worker.contract.node import Announce, Definition
from calfkit_worker.nodes.tool.arguments import Arguments
from calfkit_worker.nodes.tool.host import ToolHost, invalid_arguments, not_as_permitted
from calfkit_worker.nodes.tool.retry_counts import final_failure_part
from calfkit_worker.nodes.tool.returns import output_of
from calfkit_worker.nodes.tool.run_contexts import RunContexts
from calfkit_worker.user_code import call_user


class FunctionTool(ToolHost):
    """`contexts` is for the tool's function. The `Tool`'s own settings mean what they do there."""

    kind = "tool"

    def __init__(
        self,
        definition: Definition,
        tool: Tool[Any],
        contexts: RunContexts | None,
        *,
        timeout: float | None,
        parallel: bool,
        repeat_safe: bool,
        history: bool,
        retry: Retry | None,
    ) -> None:
        super().__init__(definition)
        self._tool = tool
        self._contexts = contexts
        self._validator_contexts = tool.args_validator and RunContexts(tool.args_validator)
        self.arguments = Arguments(tool)
        self.may_defer = bool(contexts or tool.args_validator)
        self.parallel = parallel
        self.timeout = check_seconds("timeout", timeout)
        self.retry = check_retry(retry)
        self.repeat_safe = repeat_safe
        for_library = tool.args_validator or (contexts and contexts.is_for_library)
        self.binding = ToolBinding(
            name=self.name,
            description=tool.description,
            parameters_schema=tool.tool_def.parameters_json_schema,
            topic=self.topics.input,
            timeout=self.timeout,
            history=history,
            run_context=True if for_library or tool.max_retries is not None else None,
            strict=tool.strict,
            needs_approval=tool.requires_approval or None,
        )

    @asynccontextmanager
    async def hosted(self, announce: Announce) -> AsyncIterator[None]:
        announce([self.binding])
        yield

    def may_pass(self, error: BaseException, report: ErrorReport) -> bool:
        return report.retryable or not isinstance(error, NodeFaultError)

    async def body(self, ctx: SeamContext) -> Any:
        call: ToolCallRef = ctx.payload
        # Here, and not only at the agent, so that it holds whoever sent the call.
        if self._tool.requires_approval and not step_of(ctx).call.approved:
            raise fault(
                FaultTypes.DELIVERY_REJECTED,
                f"{self.name!r} requires approval, and nobody has approved this call. Only an "
                "agent can ask for that, and only one that has this version of the tool.",
            )
        try:
            arguments = self.arguments.validate(call.args)
            difference = call.checked and self.arguments.difference(call.args, call.shown_args)
        except ValueError as error:
            return invalid_arguments(error)
        if difference:
            return not_as_permitted(difference)
        # An agent times its calls from their sending. A custom node does not know the timeout.
        limit, step = asyncio.timeout(self.timeout), step_of(ctx)
        until = self.timeout and step.services.now() + self.timeout
        try:
            async with limit:
                return await self._answer(ctx, arguments)
        except CallDeferred:
            return deferral_of(step, until, is_retried=self.may_defer and bool(self.retry))
        except TimeoutError:
            if not limit.expired():
                raise
            message = f"{self.name!r} ran past its timeout of {self.binding.timeout:g} s."
            raise fault(FaultTypes.DEADLINE_EXCEEDED, message) from None

    async def _answer(self, ctx: SeamContext, arguments: dict[str, Any]) -> Any:
        """Turn pydantic-ai's signals into results and faults."""
        try:
            return output_of(await self._run(ctx, arguments))
        except ToolFailed as error:
            return final_failure_part(error.message)
        except ModelRetry as error:
            if (most := self._tool.max_retries) is not None and ctx.payload.retry >= most:
                message = (
                    f"{self.name!r} has used its max_retries={most}. The last: {error.message}"
                )
                raise fault(FaultTypes.AGENT_SELF_RETRY_EXHAUSTED, message) from None
            return retry_text_part(error.message)
        except ApprovalRequired:
            raise fault(
                FaultTypes.DELIVERY_REJECTED,
                f"{self.name!r} raised ApprovalRequired, but a call is approved before it is "
                "sent. Use Tool(..., requires_approval=True), or a permission= policy that "
                "asks Interactive().",
            ) from None

    async def _run(self, ctx: SeamContext, arguments: dict[str, Any]) -> Any:
        tool, schema = self._tool, self._tool.function_schema
        if validator := schema.adapt_args_validator(tool.args_validator):
            with self._context(self._validator_contexts, ctx) as run_ctx:
                await call_user(validator, run_ctx, **arguments)
        with self._context(self._contexts, ctx) as run_ctx:
            limit = asyncio.timeout(tool.timeout)
            try:
                async with limit:
                    return await schema.call(arguments, run_ctx)
            except TimeoutError:
                if not limit.expired():
                    raise
                raise ModelRetry(f"Timed out after {tool.timeout} seconds.") from None

    def _context(
        self, contexts: RunContexts | None, ctx: SeamContext
    ) -> AbstractContextManager[Any]:
        if contexts is None:
            return nullcontext()
        call: ToolCallRef = ctx.payload
        known: dict[str, Any] = {
            "tool_name": self._tool.name,
            "tool_call_id": call.tool_call_id,
            "tool_call_approved": bool(step_of(ctx).call.approved),
            "retry": call.retry,
            "agent_name": ctx.emitter_node_id,
            "_make_token": lambda: token_of(step_of(ctx)),
        }
        if self._tool.max_retries is not None:
            known["max_retries"] = max(self._tool.max_retries, call.retry)
        if call.turn is not None:
            known["run_step"] = call.turn
        history = ctx.state.message_history
        is_sent = self.binding.history or len(history) > 0
        return contexts.open_with(ctx, history if is_sent else None, call.spent, known)
