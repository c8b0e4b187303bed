"""Notes on a response what others are to be shown of it."""

from contextlib import suppress
from typing import Any

from calfkit_core.content import transcript
from calfkit_core.content.files import words_of
from calfkit_core.content.parts import ContentPart, DataPart
from calfkit_core.content.stand_ins import PRIVATE, StandIn, stand_in_of, with_stand_in
from calfkit_core.content.transcript import RawMessage
from calfkit_core.content.typed.writing import json_parts
from calfkit_worker.nodes.agent.output.forms import WRAPPER, Candidate
from calfkit_worker.nodes.agent.output.spec import OutputSpec


class Concealer:
    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec

    def as_draft(self, response: RawMessage) -> RawMessage:
        """Until an answer is accepted, nothing of it is shown."""
        calls = transcript.parts_of(response, "tool-call")
        answers = [call for call in calls if call["tool_name"] in self._spec.tool_names]
        blanks: StandIn = (
            {"args": {call["tool_call_id"]: {} for call in answers}} if answers else {}
        )
        if self._spec.may_hide:
            response = with_stand_in(response, PRIVATE, blanks if calls else {"text": ""})
        return response

    def as_accepted(
        self, response: RawMessage, candidate: Candidate, call_id: str | None, output: Any
    ) -> RawMessage:
        """Show the output's JSON in the answer's place."""
        parts = self.json_of(output)
        if parts is not None and (draft := stand_in_of(response, PRIVATE)):
            response = with_stand_in(response, PRIVATE, _showing(draft, candidate, call_id, parts))
        return response

    def json_of(self, value: Any) -> list[ContentPart] | None:
        with suppress(ValueError):  # A seam may yet replace it with something that has some.
            return json_parts(value, self._spec.type)
        return None


def _showing(
    draft: StandIn, candidate: Candidate, call_id: str | None, parts: list[ContentPart]
) -> StandIn:
    if call_id is None:
        return {"text": words_of(parts)}
    args: dict[str, Any]
    match parts:
        case [DataPart(data=dict(data))] if not candidate.form.is_wrapped:
            args = data
        case [DataPart(data=data)]:
            args = {WRAPPER: data}
        case _:
            args = {WRAPPER: words_of(parts) if parts else None}
    return draft | {"args": draft["args"] | {call_id: args}}
