"""Notes on a response what others are to be shown of it."""

from contextlib import suppress
from typing import Any

from calfkit_core.content import transcript
from calfkit_core.content.files import words_of
from calfkit_core.content.parts import ContentPart, DataPart
from calfkit_core.content.stand_ins import HELD, PRIVATE, StandIn, stand_in_of, with_stand_in
from calfkit_core.content.transcript import RawMessage
from calfkit_core.content.typed.writing import json_parts
from calfkit_worker.nodes.agent.output.forms import WRAPPER, Candidate, FunctionForm
from calfkit_worker.nodes.agent.output.spec import OutputSpec


class Concealer:
    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec

    def as_draft(self, response: RawMessage, *, is_held: bool) -> RawMessage:
        """Until an answer is accepted, nothing of it is shown."""
        calls = transcript.parts_of(response, "tool-call")
        answers = [call for call in calls if call["tool_name"] in self._spec.tool_names]
        args: StandIn = {call["tool_call_id"]: {} for call in answers}
        no_args: StandIn = {"args": args} if args else {}
        no_text = {"text": ""} if transcript.parts_of(response, "text") or not calls else {}
        if self._spec.may_hide:
            response = with_stand_in(response, PRIVATE, no_args if calls else no_text)
        return with_stand_in(response, HELD, no_args | no_text) if is_held else response

    def as_accepted(
        self,
        response: RawMessage,
        candidate: Candidate,
        call_id: str | None,
        written: list[ContentPart] | None,
        output: Any,
    ) -> RawMessage:
        """Show the output's JSON in the answer's place. `written` is that from before any check."""
        if (parts := self.json_of(output)) is None:
            return response
        # A function's arguments may have secrets, and two masks are equal whatever they hide.
        is_unchanged = parts == written and not isinstance(candidate.form, FunctionForm)
        for kind in HELD, PRIVATE:
            if draft := stand_in_of(response, kind):
                if kind == HELD and is_unchanged:
                    shown = _released(draft, response, candidate, call_id)
                else:
                    shown = _showing(draft, candidate, call_id, parts)
                response = with_stand_in(response, kind, shown)
        return response

    def json_of(self, value: Any) -> list[ContentPart] | None:
        with suppress(ValueError):  # A seam may yet replace it with something that has some.
            return json_parts(value, self._spec.type, validated=not self._spec.runs_functions)
        return None


def _released(
    draft: StandIn, response: RawMessage, candidate: Candidate, call_id: str | None
) -> StandIn | None:
    """Show the answer as it was written, but no remark beside it."""
    if call_id is not None:
        return draft | {"args": {i: args for i, args in draft["args"].items() if i != call_id}}
    text = candidate.excerpt or transcript.text_in(response)
    parts = transcript.parts_of(response, "text")
    return None if text == "".join(part["content"] for part in parts) else {"text": text}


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
