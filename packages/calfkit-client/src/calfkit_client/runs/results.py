"""A finished run, as its caller reads it."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from calfkit_core.content.history import History
from calfkit_core.content.parts import ContentPart, value_of
from calfkit_core.content.state import State
from calfkit_core.content.typed.reading import read_whole_output
from calfkit_core.events import Usage
from calfkit_core.exceptions import NodeFaultError, StateElidedError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.run_events import RunCompleted, RunFailed
from calfkit_core.formats.wire import ReplyMessage

OutputT = TypeVar("OutputT")


class InvocationResult(Generic[OutputT]):
    """The output of a run, and the state that it ended in."""

    def __init__(self, reply: ReplyMessage, output_type: type[OutputT]) -> None:
        if reply.report:
            raise error_of(reply.report, reply)
        self.output: OutputT = read_whole_output(reply.parts, output_type)
        self.output_parts: list[ContentPart] = reply.parts
        self.correlation_id: str = reply.correlation_id
        self.emitter_node_id: str | None = reply.emitter_node_id
        self.emitter_node_kind: str | None = reply.emitter_node_kind
        self.deps: Mapping[str, Any] = reply.deps or {}
        self.usage: Usage = reply.spent.usage if reply.spent else Usage()
        self.state_elided: bool = bool(reply.state_elided)
        self._state = reply.state or State()

    @property
    def state(self) -> State:
        if self.state_elided:
            raise StateElidedError(
                f"The history of run {self.correlation_id!r} did not fit in a message, so only "
                "its output was sent. Trim it in a seam, or raise max_message_bytes if you set it."
            )
        return self._state

    @property
    def message_history(self) -> History:
        """All that was said. Pass it as `message_history=` to carry on from here.

        For a turn of a `conversation()`, it is what that turn added.
        """
        return self.state.message_history

    @property
    def metadata(self) -> Any:
        return self.state.metadata

    def __repr__(self) -> str:
        return f"InvocationResult(output={self.output!r}, correlation_id={self.correlation_id!r})"


def error_of(report: ErrorReport, reply: ReplyMessage) -> NodeFaultError:
    error = NodeFaultError(report)
    if reply.spent:
        error.usage = reply.spent.usage
    return error


def terminal_of(reply: ReplyMessage) -> RunCompleted | RunFailed:
    if reply.report:
        return RunFailed(report=reply.report, correlation_id=reply.correlation_id)
    return RunCompleted(
        output=value_of(reply.parts),
        correlation_id=reply.correlation_id,
        agent=reply.emitter_node_id,
    )
