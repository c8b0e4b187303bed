"""Reads what a model's response asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from calfkit_core.content import transcript
from calfkit_core.content.transcript import RawMessage, RawPart
from calfkit_core.formats.wire import ToolCallRef
from calfkit_worker.contract.actions import Request
from calfkit_worker.contract.context import StepState
from calfkit_worker.nodes.agent.offered_tools import HANDOFF_TO_AGENT, OfferedTool
from calfkit_worker.nodes.agent.output.forms import Candidate
from calfkit_worker.nodes.agent.output.spec import OutputSpec
from calfkit_worker.nodes.tool.retry_counts import progress_for


@dataclass(slots=True)
class ModelCall:
    """One call in a response. With a `problem`, it is refused and the model is told why."""

    id: str
    name: str
    written: Any
    args: dict[str, Any]
    problem: str | None = None
    offer: OfferedTool | None = None
    candidate: Candidate | None = None

    @property
    def is_final(self) -> bool:
        return self.problem is None and self.offer is None

    @property
    def is_handoff(self) -> bool:
        built_in = self.offer is not None and self.offer.binding is None
        return built_in and self.name == HANDOFF_TO_AGENT

    def request(self, step: StepState) -> Request:
        binding = self.offer and self.offer.binding
        progress = progress_for(self.name, step, as_library=bool(binding and binding.run_context))
        ref = ToolCallRef(name=self.name, args=self.args, tool_call_id=self.id, **progress)
        if self.problem or self.offer is None:
            return Request(tool_call=ref, tag=self.id)
        return self.offer.request(ref)


def read_calls(
    response: RawMessage, offers: Mapping[str, OfferedTool], output: OutputSpec
) -> list[ModelCall]:
    calls = [_read(part, offers, output) for part in transcript.parts_of(response, "tool-call")]
    # The arguments may look whole, since some providers close an object that was cut short.
    cut_off = response.get("finish_reason") == "length"
    if cut_off and calls and response["parts"][-1]["part_kind"] == "tool-call":
        calls[-1].problem = "Your response was cut off at its token limit. Make a shorter call."
    return calls


def _read(part: RawPart, offers: Mapping[str, OfferedTool], output: OutputSpec) -> ModelCall:
    call = ModelCall(part["tool_call_id"], part["tool_name"], part.get("args"), {})
    try:
        call.args = transcript.arguments_of(part)
    except ValueError as error:
        call.problem = f"The arguments are not a valid JSON object: {error}"
        return call
    if call.name in output.tool_names:
        try:
            call.candidate = output.read_call(call.name, call.args)
        except ValueError as error:
            call.problem = f"The answer is not valid: {error}"
    elif offer := offers.get(call.name):
        call.args = offer.names.restore(call.args) if offer.names else call.args
        call.offer, call.problem = offer, offer.problem_with(call.args)
    else:
        call.problem = f"There is no such tool. You have: {', '.join(offers) or 'none'}."
    return call
