"""What a caller is shown of a run. Only an operator's has arguments, results or errors' words."""

import base64
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from calfkit_client.index.history import RunHistory
from calfkit_client.index.run_info import RunStatus, info_of
from calfkit_core.content.files import words_of
from calfkit_core.content.parts import ContentPart, FilePart, value_of
from calfkit_core.events import Usage
from calfkit_core.faults import ErrorReport, FaultTypes, render_fault_for_model
from calfkit_server.callers import Scope

ANSWER_GONE = "calf.run.answer_gone"

_PLAIN_WORDS = {
    ANSWER_GONE: "The run has completed, but the broker no longer has its answer.",
    FaultTypes.RUN_CANCELLED: "The run was cancelled.",
    FaultTypes.RUN_DUPLICATE: "This id was used for another request. Give each run its own.",
    FaultTypes.RUN_ERASED: "The run's conversation has been erased.",
    FaultTypes.RUN_NOT_RESUMABLE: "The run can no longer be resumed.",
    FaultTypes.DEADLINE_EXCEEDED: "The run did not end in time.",
    FaultTypes.BUDGET_EXCEEDED: "The run has used up its budget.",
    FaultTypes.MODEL_REFUSED: "The model refused to answer.",
    FaultTypes.MODEL_OUTPUT_CUT_OFF: "The model's answer was cut off.",
    FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED: "The conversation is too long for the model.",
    FaultTypes.MODEL_FILE_UNSUPPORTED: "The model cannot read a file of this type.",
}


class View(BaseModel):
    """A reply. Each field is always there, if only as null."""

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class File(View):
    media_type: str
    data: str | None = Field(default=None, description="In base64.")
    uri: str | None = None

    @classmethod
    def of(cls, part: FilePart) -> "File":
        data = None if part.data is None else base64.b64encode(part.data).decode()
        return cls(media_type=part.media_type, data=data, uri=part.uri)


class RunError(View):
    type: str = Field(description="The fault's `error_type`.")
    message: str
    report: ErrorReport | None = Field(default=None, description="For an operator.")


class Approval(View):
    """A call that waits for a person."""

    id: str
    run: str
    agent: str
    tool: str
    args: Any = None
    tool_call_id: str | None = None
    detail: dict[str, Any] = Field(description="What the agent's policy added.")
    is_editable: bool
    requested_at: datetime | None = None
    expires_at: datetime | None = None


class RunSummary(View):
    id: str
    correlation_id: str = Field(description="Its id in the mesh, as `ck trace` takes it.")
    agent: str
    conversation: str | None = None
    status: RunStatus
    started_at: datetime
    ended_at: datetime | None = None
    waiting_for: list[str] = Field(default_factory=list, description="For an operator.")
    error: RunError | None = None
    usage: Usage = Usage()
    is_erased: bool = Field(default=False, description="With its conversation.")


class Answer(View):
    """What a run gave. It is all empty if the broker no longer has it."""

    output: Any = Field(default=None, description="Text, or a typed output's JSON.")
    text: str | None = Field(default=None, description="The output as text.")
    files: list[File] = Field(default_factory=list)


class RunState(Answer, RunSummary):
    approvals: list[Approval] = Field(default_factory=list, description="For an operator.")


class Viewer:
    """Makes the views of one caller."""

    def __init__(self, scope: Scope, is_operator: bool) -> None:
        self.scope = scope
        self.is_operator = is_operator

    def summary(self, run: RunHistory) -> RunSummary:
        info = info_of(run)
        return RunSummary(
            id=self.scope.shown(info.correlation_id),
            correlation_id=info.correlation_id,
            agent=info.agent,
            conversation=info.conversation and self.scope.shown(info.conversation),
            status=info.status,
            started_at=info.started_at,
            ended_at=info.ended_at,
            waiting_for=list(info.waiting_for) if self.is_operator else [],
            error=self.error(info.error_type, info.error_message) if info.error_type else None,
            usage=info.usage,
            is_erased=run.is_erased,
        )

    def error(self, error_type: str, message: str | None = None) -> RunError:
        """An error's own words may quote a tool's arguments, its result or the deps."""
        plain = _PLAIN_WORDS.get(error_type, "The run failed.")
        return RunError(type=error_type, message=(self.is_operator and message) or plain)

    def fault(self, report: ErrorReport) -> RunError:
        has_words = report.message or report.exception
        error = self.error(report.error_type, render_fault_for_model(report) if has_words else None)
        return error.model_copy(update={"report": report}) if self.is_operator else error


def answer_of(parts: Sequence[ContentPart]) -> Answer:
    said = [part for part in parts if not isinstance(part, FilePart)]
    files = [File.of(part) for part in parts if isinstance(part, FilePart)]
    return Answer(output=value_of(said), text=words_of(said), files=files)
