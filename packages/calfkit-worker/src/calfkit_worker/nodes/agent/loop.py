"""The agent loop: one model turn for each step."""

import difflib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai.messages import InstructionPart, ModelMessage
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings

from calfkit_core.content import transcript
from calfkit_core.content.files import words_of
from calfkit_core.content.history import Cell
from calfkit_core.content.parts import ContentPart, TextPart, invalid_call_part, retry_text_part
from calfkit_core.content.transcript import RawMessage
from calfkit_core.content.typed.writing import typed_parts
from calfkit_core.exceptions import NodeFaultError, fault
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.rows import Link
from calfkit_core.formats.run_events import (
    AgentMessageEvent,
    HandoffEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from calfkit_core.formats.topics import agent_input
from calfkit_core.formats.wire import ToolCallRef
from calfkit_core.permissions import PermissionPolicy, check_policy
from calfkit_core.retry import Retry, check_retry
from calfkit_turns.members import secrets_of, without_sdk_retries
from calfkit_turns.turn import ModelTurn
from calfkit_worker.contract.actions import Answer, Batch, Request, ReturnCall, TailCall
from calfkit_worker.contract.context import SeamContext, StepServices, StepState, step_of
from calfkit_worker.contract.node import Announce, Definition
from calfkit_worker.nodes.agent.agent_node import AgentNode
from calfkit_worker.nodes.agent.hooks import HistoryProcessors, Instructions
from calfkit_worker.nodes.agent.model_calls import ModelCall, read_calls
from calfkit_worker.nodes.agent.offered_tools import OfferedTool, with_files
from calfkit_worker.nodes.agent.output.concealing import Concealer
from calfkit_worker.nodes.agent.output.forms import Candidate
from calfkit_worker.nodes.agent.output.gates import QualityGate
from calfkit_worker.nodes.agent.output.review import Rejected, Review
from calfkit_worker.nodes.agent.output.spec import OutputSpec
from calfkit_worker.nodes.agent.results import problem_with, results_messages, tool_results
from calfkit_worker.nodes.agent.selectors import Handoff, Messaging
from calfkit_worker.nodes.agent.toolset import ToolChoice, Toolset
from calfkit_worker.nodes.model.faults import advice_on, describe_failure
from calfkit_worker.nodes.model.files import ask_with_files
from calfkit_worker.nodes.model.progress import ProgressSender
from calfkit_worker.nodes.model.turn import take_turn
from calfkit_worker.nodes.model.view import View
from calfkit_worker.nodes.tool.edits import read_edit
from calfkit_worker.nodes.tool.retry_counts import count_retries

_TOO_BUSY = (429, 503, 529)


class AgentLoop(AgentNode):
    def __init__(
        self,
        definition: Definition,
        *,
        system_prompt: str,
        tools: Sequence[ToolChoice],
        model: Model | str,
        output_type: Any,
        settings: Mapping[str, Any],
        peers: Sequence[Messaging | Handoff],
        gates: Sequence[QualityGate],
        permission: PermissionPolicy | None,
        history_processors: Sequence[Callable[..., Any]],
        retry: Retry | None,
        **options: Any,
    ) -> None:
        super().__init__(definition, model=model, **options)
        if not isinstance(model, Model | str):
            raise TypeError("model_client is a model client, or a string: 'provider:name'.")
        if not isinstance(system_prompt, str | None):
            raise TypeError("system_prompt is a string. To compute it, use @agent.instructions.")
        self.retry = check_retry(retry)
        self._system_prompt = system_prompt
        self._model = model
        self._settings = self._request_settings = _checked_settings(settings)
        self._output = OutputSpec(output_type)
        self._concealer = Concealer(self._output)
        self.permission = None if permission is None else check_policy(permission)
        self._toolset = self._toolset_of(tools, peers)
        self._processors = HistoryProcessors(history_processors)
        self.review = Review(self._output, gates)
        self.instructions: list[Instructions] = []

    def add_tools(self, tools: Iterable[ToolChoice]) -> None:
        self._toolset = self._toolset_of([*self._toolset.choices, *tools], self._toolset.peers)

    def _toolset_of(
        self, tools: Iterable[ToolChoice], peers: Iterable[Messaging | Handoff]
    ) -> Toolset:
        return Toolset(self.name, tools, peers, self._output.tool_names, self.permission)

    @property
    def output_type(self) -> Any:
        return Any if self._output.runs_functions else self._output.type

    @property
    def checks_answers(self) -> bool:
        return self.review.has_checks or super().checks_answers

    @property
    def _conceals(self) -> bool:
        return self._output.may_hide or self.withholds_text()

    def parts_of(self, output: Any, *, from_seam: bool) -> list[ContentPart]:
        validated = not (from_seam or self._output.runs_functions)
        return typed_parts(output, self._output.type, validated=validated)

    def topic_names(self) -> list[str]:
        return [*super().topic_names(), *(tool.topics.input for tool in self._toolset.nodes)]

    def may_call(self, request: Request) -> bool:
        return self._toolset.declares(request)

    async def read_edit(
        self, call: ToolCallRef, args: dict[str, Any], services: StepServices
    ) -> dict[str, Any]:
        offer = (await self._toolset.resolve(services)).get(call.name)
        return read_edit(offer.arguments if offer else None, args, call.shown_args)

    def links(self) -> list[Link]:
        return [*super().links(), *self._toolset.links()]

    def discovers(self) -> set[str]:
        return self._toolset.discovers()

    @asynccontextmanager
    async def hosted(self, announce: Announce) -> AsyncIterator[Model]:
        self._model = infer_model(self._model)  # A missing key or SDK stops the start.
        self._request_settings = without_sdk_retries(self._model, self._settings)
        # Entering renews an HTTP client that was closed, or that belongs to an earlier event loop.
        async with self._model:
            announce([])
            yield self._model

    def describe(self, error: BaseException) -> ErrorReport:
        return describe_failure(error, secrets_of(self._model, self._settings))

    def may_pass(self, error: BaseException, report: ErrorReport) -> bool:
        return report.retryable and not isinstance(error, NodeFaultError)

    def is_throttled(self, report: ErrorReport) -> bool:
        return report.details.get("status_code") in _TOO_BUSY or "retry_after" in report.details

    def prepare(self, ctx: SeamContext) -> None:
        super().prepare(ctx)
        if results := tool_results(ctx):
            self._say(ctx, *results_messages(results))
            count_retries(step_of(ctx).memo, results)

    async def body(self, ctx: SeamContext) -> Any:
        step = step_of(ctx)
        if ctx.callee_results:
            self._count_turn(ctx, problem_with(ctx.callee_results))
        self._begin_turn(step)
        offers = await self._toolset.resolve(step.services)
        instructions, processed = await self._instructions(ctx), await self._processors.apply(ctx)
        view = View(self.name, ctx.state.message_history)
        shown = View(self.name, processed) if processed else view
        if shown.has_files:
            offers = with_files(offers, processed or ctx.state.message_history)
        tells_of_text = not step.withholds_text
        if self._output.may_hide and not self._stream_held_text:
            step.withholds_text = True  # Any chunk may be part of the answer.
        held = self.checks_answers or not self._output.is_text
        with ProgressSender(step, held=held, answer_tools=self._output.tool_names) as progress:
            ask = partial(self._ask, step, instructions, offers, progress, view.fresh_id)
            response = await ask_with_files(shown, step.services.hosted, ask)
        if held and self._conceals:
            response = self._concealer.as_draft(response, is_held=self.withholds_text())
        step.answer = self._say(ctx, response)
        calls = read_calls(response, offers, self._output)
        text = transcript.text_in(response)
        if not calls:
            return await self._on_text(ctx, text, progress)
        if text.strip() and tells_of_text:
            step.note(AgentMessageEvent, parts=[TextPart(text)])
        for call in calls:
            if call.problem and call.name in self._output.tool_names:
                self.review.count_invalid(step, call.name, call.problem)
        handoff = next((call for call in calls if call.is_handoff and not call.problem), None)
        # An answer written beside calls to tools was written without their results.
        awaits_results = not handoff and any(c.offer and not c.is_handoff for c in calls)
        if any(call.is_final for call in calls) and not awaits_results:
            return await self._on_answers(ctx, calls, progress)
        step.answer = []
        return self._hand_off(ctx, calls, handoff) if handoff else self._call(ctx, calls)

    async def _instructions(self, ctx: SeamContext) -> str | None:
        computed = [await instructions.text(ctx) for instructions in self.instructions]
        texts = filter(None, [self._system_prompt, *computed, ctx.state.temp_instructions])
        return "\n\n".join(texts).strip() or None

    async def _ask(
        self,
        step: StepState,
        instructions: str | None,
        offers: Mapping[str, OfferedTool],
        progress: ProgressSender,
        fresh_id: Callable[[str], str],
        messages: list[ModelMessage],
    ) -> RawMessage:
        *earlier, last = messages
        parameters = ModelRequestParameters(
            function_tools=[offer.definition for offer in offers.values()],
            instruction_parts=[InstructionPart(instructions)] if instructions else None,
            **self._output.parameters,
        )
        turn = ModelTurn(
            step.services.hosted,
            [*earlier, replace(last, instructions=instructions)],  # type: ignore[arg-type]
            self._request_settings,
            parameters,
        )
        is_last_try = step.memo.get("bad_turns", 0) + 1 >= self._output.max_bad_turns
        with advice_on(offers):
            return await take_turn(turn, step, self._meter, progress, fresh_id, is_last_try)

    async def _on_text(self, ctx: SeamContext, text: str, progress: ProgressSender) -> Any:
        try:
            output = await self._reviewed(ctx, self._read(ctx, text))
        except Rejected as rejected:
            progress.discard()
            self._say(ctx, transcript.correction(str(rejected)))
            return Batch([])
        given = words_of(self._concealer.json_of(output) or []) if isinstance(output, str) else ""
        if given != text:
            self._note_output(ctx, given)
        return ReturnCall(ctx.state, output)

    async def _reviewed(
        self, ctx: SeamContext, candidate: Candidate, call_id: str | None = None
    ) -> Any:
        """Return the output that an answer makes, or raise `Rejected`."""
        if not self._conceals:
            return await self.review.output_of(ctx, candidate, call_id)
        written = self._concealer.json_of(candidate.value)  # A validator may change it in place.
        output = await self.review.output_of(ctx, candidate, call_id)
        [said] = self._unsay(ctx)
        accepted = self._concealer.as_accepted(said.raw, candidate, call_id, written, output)
        step_of(ctx).answer = self._say(ctx, accepted)
        return output

    def _note_output(self, ctx: SeamContext, output: str) -> None:
        """A function or a type may hide some of what the model wrote, so a transcript must too."""
        [said] = self._unsay(ctx)
        step_of(ctx).answer = self._say(ctx, transcript.with_output(said.raw, output))

    def _read(self, ctx: SeamContext, text: str) -> Candidate:
        try:
            candidate = self._output.read_text(text)
        except ValueError as error:
            feedback = f"Your response was not a valid answer ({error}). {self._output.advice}"
            self._count_turn(ctx, feedback)
            self.review.count_invalid(step_of(ctx), None, feedback)
            raise Rejected(feedback) from None
        self._count_turn(ctx, None)
        return candidate

    async def _on_answers(
        self, ctx: SeamContext, calls: list[ModelCall], progress: ProgressSender
    ) -> Any:
        """The first answer to be accepted ends the run."""
        answers = [(call, call.candidate) for call in calls if call.is_final and call.candidate]
        for call, candidate in answers:
            try:
                output = await self._reviewed(ctx, candidate, call.id)
            except Rejected as rejected:
                call.problem = str(rejected)
            else:
                step_of(ctx).answer += self._close(ctx, calls, call, "Accepted.")
                return ReturnCall(ctx.state, output)
        self._close(ctx, calls, call, call.problem or "")
        progress.discard()
        return Batch([])

    def _hand_off(self, ctx: SeamContext, calls: list[ModelCall], handoff: ModelCall) -> TailCall:
        target = handoff.args["name"]
        self._close(ctx, calls, handoff, f"{target} has taken over.")
        step_of(ctx).note(HandoffEvent, target=target, reason=handoff.args["message"])
        return TailCall(agent_input(target), ctx.state)

    def _call(self, ctx: SeamContext, calls: list[ModelCall]) -> Batch:
        for call in calls:
            if call.name in self._output.tool_names and step_of(ctx).withholds_text:
                call.args = {}  # A refused call is kept for the run's trace.
            if call.is_final:
                call.problem = "Not accepted yet. Read your other calls' results, and answer again."
        batch = Batch([])
        for call in calls:
            self._note_call(ctx, call, call.written if call.problem else call.args)
            refusal = call.problem and Answer(parts=[invalid_call_part(call.problem)], denied=True)
            batch.calls.append((call.request(step_of(ctx)), refusal or None))
        return batch

    def _close(
        self, ctx: SeamContext, calls: list[ModelCall], winner: ModelCall, said: str
    ) -> list[Cell]:
        """Answer every call of a turn that one of them decided."""
        parts = []
        for call in calls:
            if call is winner:
                parts.append(transcript.tool_return(call.id, call.name, said))
                continue
            reason = call.problem or f"Not run, because {winner.name} ended the turn."
            parts.append(transcript.tool_return(call.id, call.name, reason, "denied"))
            named = {"tool_call_id": call.id, "name": call.name}
            self._note_call(ctx, call, call.written)
            refusal = [retry_text_part(reason)]
            step_of(ctx).note(ToolResultEvent, **named, parts=refusal, outcome="denied")
        self._count_turn(ctx, None)
        return self._say(ctx, transcript.request(parts))

    def _note_call(self, ctx: SeamContext, call: ModelCall, args: Any) -> None:
        step = step_of(ctx)
        is_withheld = step.withholds_text and call.name in self._output.tool_names
        shown = None if is_withheld else args
        step.note(ToolCallEvent, tool_call_id=call.id, name=call.name, args=shown)

    def _count_turn(self, ctx: SeamContext, problem: str | None) -> None:
        memo = step_of(ctx).memo
        in_a_row = memo.pop("bad_turns", 0) + 1
        if problem and in_a_row >= self._output.max_bad_turns:
            message = f"The model took {in_a_row} unusable turns in a row. The last: {problem}"
            raise fault(FaultTypes.AGENT_SELF_RETRY_EXHAUSTED, message)
        if problem:
            memo["bad_turns"] = in_a_row


def _checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    # Each provider adds settings of its own, so only a near miss is known to be a mistake.
    known = ModelSettings.__annotations__
    for name in settings.keys() - known.keys():
        if close := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.88):
            raise TypeError(f"model_settings has no {name!r}. Did you mean {close[0]!r}?")
    return dict(settings)
