"""Reads what a model's response asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_ai.messages import BinaryContent, ModelRequest, ToolReturnPart

from calfkit_core import transcript
from calfkit_core.parts import ContentPart, FilePart, is_retry, text_of, value_of
from calfkit_core.topics import agent_input
from calfkit_core.transcript import RawMessage, RawPart
from calfkit_core.values import json_text
from calfkit_core.wire import ToolCallRef
from calfkit_worker.nodes.actions import Request
from calfkit_worker.nodes.context import CalleeResult
from calfkit_worker.nodes.model_turn import slim
from calfkit_worker.nodes.output import FINAL_RESULT, StructuredOutput
from calfkit_worker.nodes.toolset import HANDOFF_TO_AGENT, Offer

_SHOWN_TO_MODELS = ("image/png", "image/jpeg", "image/gif", "image/webp")


@dataclass(slots=True)
class ModelCall:
    """One call in a response. With a `problem`, it is refused and the model is told why."""

    id: str
    name: str
    written: Any
    args: dict[str, Any]
    problem: str | None = None
    offer: Offer | None = None
    output: Any = None

    @property
    def is_final(self) -> bool:
        return self.problem is None and self.offer is None

    @property
    def is_handoff(self) -> bool:
        built_in = self.offer is not None and self.offer.binding is None
        return built_in and self.name == HANDOFF_TO_AGENT

    def request(self, retry: int) -> Request:
        ref = ToolCallRef(name=self.name, args=self.args, tool_call_id=self.id, retry=retry)
        if self.problem or self.offer is None:
            return Request(tool_call=ref, tag=self.id)
        if (binding := self.offer.binding) is None:
            topic = agent_input(self.args["name"])
            return Request(topic=topic, body=self.args["message"], tool_call=ref, tag=self.id)
        return Request(
            topic=binding.topic,
            tool=binding.remote_name or binding.name,
            timeout=binding.timeout,
            shares_state=binding.history or None,
            tool_call=ref,
            tag=self.id,
        )


def read_calls(
    response: RawMessage, offers: Mapping[str, Offer], output: StructuredOutput | None
) -> list[ModelCall]:
    calls = [_read(part, offers, output) for part in transcript.parts_of(response, "tool-call")]
    # The arguments may look whole, since some providers close an object that was cut short.
    cut_off = response.get("finish_reason") == "length"
    if cut_off and calls and response["parts"][-1]["part_kind"] == "tool-call":
        calls[-1].problem = "Your response was cut off at its token limit. Make a shorter call."
    return calls


def _read(part: RawPart, offers: Mapping[str, Offer], output: StructuredOutput | None) -> ModelCall:
    call = ModelCall(part["tool_call_id"], part["tool_name"], part.get("args"), {})
    try:
        call.args = transcript.arguments_of(part)
    except ValueError as error:
        call.problem = f"The arguments are not a valid JSON object: {error}"
        return call
    if output and call.name == FINAL_RESULT:
        try:
            call.output = output.from_arguments(call.args)
        except ValueError as error:
            call.problem = f"The answer is not valid: {error}"
    elif offer := offers.get(call.name):
        call.offer, call.problem = offer, offer.problem_with(call.args)
    else:
        call.problem = f"There is no such tool. You have: {', '.join(offers) or 'none'}."
    return call


def outcome_of(result: CalleeResult) -> Any:
    if result._denied:
        return "denied"
    return (
        "failed" if is_retry(result.parts) or (result.fault and not result.handled) else "success"
    )


def results_message(results: list[CalleeResult]) -> RawMessage:
    """Give the model the results of its calls."""
    parts = [
        ToolReturnPart(
            call.name, _content(result.parts), call.tool_call_id or "", outcome=outcome_of(result)
        )
        for result in results
        if (call := result._tool_call)
    ]
    return slim(ModelRequest(parts))


def _content(parts: list[ContentPart]) -> Any:
    if not any(isinstance(part, FilePart) for part in parts):
        return text_of(parts) if is_retry(parts) else _plain(value_of(parts))
    pieces = [_file(part) if isinstance(part, FilePart) else text_of([part]) for part in parts]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    return [piece for piece in pieces if not isinstance(piece, str) or piece.strip()]


def _plain(value: Any) -> Any:
    # On loading a history, pydantic-ai takes any object of this kind for a file.
    text = json_text(value)
    return text if '"kind":"binary"' in text else value


def _file(part: FilePart) -> BinaryContent | str:
    # An address is only ever shown: a tool must not make the agent's process fetch one.
    if part.data is not None and part.media_type in _SHOWN_TO_MODELS:
        return BinaryContent(part.data, media_type=part.media_type)
    where = f"at {part.uri}" if part.uri else f"of {len(part.data or b'')} bytes"
    return f"[A file of type {part.media_type}, {where}]"
