"""Makes the context for a tool, or for any function that was written for pydantic-ai."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypeVar, get_args

from pydantic_ai import RunContext, RunUsage, UserError
from pydantic_ai.messages import ModelMessage, UserPromptPart

from calfkit_core.budget import Spend
from calfkit_core.content import transcript
from calfkit_core.content.history import History, cells_of
from calfkit_core.events import Usage
from calfkit_core.limits import MAX_STEPS_PER_FRAME
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.read_only import read_only
from calfkit_worker.nodes.tool.context import ToolContext
from calfkit_worker.nodes.tool.deps import DepsType
from calfkit_worker.nodes.tool.signature import context_type_of, name_of


class _Unknown:
    """Stands in for a field whose default would be untrue. A value on the instance hides it."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        raise UserError(f"ctx.{self._name} is not known here. {self._advice}")


class _LibraryContext(ToolContext):
    """What a `RunContext` parameter gets: each field is as in pydantic-ai, or raises."""

    messages: Any = _Unknown("Declare the tool with history=True.")
    prompt: Any = _Unknown("Declare the tool with history=True.")
    usage: Any = _Unknown("Only an agent of this version or later sends it.")
    run_step: Any = _Unknown("Only an agent of this version or later sends it.")
    model: Any = _Unknown("The agent may be in another process. Pass what you need in deps.")
    usage_limits: Any = _Unknown("Calfkit limits a run with a Budget, which the agent keeps.")
    retries: Any = _Unknown("ctx.retry has this function's own count.")
    conversation_id: Any = _Unknown("Pass it in deps.")
    model_settings: Any = _Unknown("The agent may be in another process. Pass them in deps.")
    pending_messages: Any = _Unknown("To tell the model more, return a ToolReturn with content.")
    output_tools: Any = _Unknown("No pydantic-ai Agent is running.")
    agent: Any = _Unknown("No pydantic-ai Agent is running.")
    tool_manager: Any = _Unknown("No pydantic-ai Agent is running.")
    root_capability: Any = _Unknown("No pydantic-ai Agent is running.")
    capabilities: Any = _Unknown("No pydantic-ai Agent is running.")

    def __repr__(self) -> str:
        return f"<RunContext of {self.correlation_id!r}>"


_UNKNOWN = {name for name, value in vars(_LibraryContext).items() if isinstance(value, _Unknown)}


def takes_run_context(function: Callable[..., Any]) -> bool:
    return context_type_of(function) is not None


class RunContexts:
    """Makes the contexts for a function's first parameter, as its annotation asks.

    `unannotated` is the type of a parameter that has none.
    """

    def __init__(self, function: Callable[..., Any], unannotated: Any = RunContext) -> None:
        declared = context_type_of(function) or unannotated
        self.is_for_library = not (isinstance(declared, type) and issubclass(declared, ToolContext))
        [deps] = get_args(declared) or [Any]
        is_untyped = deps in (Any, object) or isinstance(deps, TypeVar)
        self._deps = None if is_untyped else DepsType(deps, name_of(function))

    def open(self, ctx: SeamContext, **known: Any) -> AbstractContextManager[ToolContext]:
        """Enter the context of a function that runs in the agent's own step."""
        step = step_of(ctx)
        own = {"agent_name": ctx.node_id, "run_step": step.memo.get("turn", 0)}
        if step.call.conversation:
            own["conversation_id"] = step.call.conversation.id
        own_copy = History(ctx.state.message_history)  # So that no change to a message is stored.
        return self.open_with(ctx, own_copy, step.spent, own | known)

    @contextmanager
    def open_with(
        self, ctx: SeamContext, history: History | None, spent: Spend | None, known: dict[str, Any]
    ) -> Iterator[ToolContext]:
        """What the function adds to `usage`, as a pydantic-ai agent does, counts for the run."""
        step = step_of(ctx)
        fields: dict[str, Any] = {
            "run_id": ctx.correlation_id,
            "correlation_id": ctx.correlation_id,
            "resources": ctx.resources,
            "idempotency_key": ctx.idempotency_key,
            "deadline": step.call.deadline and datetime.fromtimestamp(step.call.deadline, UTC),
            "max_retries": MAX_STEPS_PER_FRAME,  # Only the run's budget limits them.
        }
        if history is not None:
            messages = list(history)
            # In pydantic-ai, a change to this list would be a change to the run's history.
            fields["messages"] = read_only(messages) if self.is_for_library else messages
            fields["prompt"] = _prompt(history, messages)
        if spent is not None:
            fields["usage"] = _run_usage(spent)
        fields |= known
        with self._deps.read(ctx.deps) if self._deps else nullcontext(ctx.deps) as deps:
            made = (_LibraryContext if self.is_for_library else ToolContext)(deps=deps, **fields)
            for name in _UNKNOWN - fields.keys() if self.is_for_library else ():
                vars(made).pop(name, None)
            usage = vars(made).get("usage", RunUsage())
            before = copy(usage)
            try:
                yield made
            finally:
                if usage.requests > before.requests:
                    step.spent += _added(usage, before)


def _prompt(history: History, messages: list[ModelMessage]) -> Any:
    prompts = [
        part.content
        for cell, message in zip(cells_of(history), messages, strict=True)
        for part in message.parts
        if isinstance(part, UserPromptPart) and not transcript.is_correction(cell.raw)
    ]
    return prompts[-1] if prompts else None


def _run_usage(spent: Spend) -> RunUsage:
    usage = spent.usage
    return RunUsage(
        requests=spent.turns,
        input_tokens=usage.input_tokens or 0,
        output_tokens=usage.output_tokens or 0,
        cost=None if usage.cost_usd is None else Decimal(str(usage.cost_usd)),
    )


def _added(now: RunUsage, before: RunUsage) -> Spend:
    read, written = now.input_tokens - before.input_tokens, now.output_tokens - before.output_tokens
    cost = float((now.cost or 0) - (before.cost or 0)) or None
    usage = Usage(read, written, read + written, cost)
    return Spend(turns=now.requests - before.requests, usage=usage)
