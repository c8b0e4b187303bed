"""The agent loop: one model turn for each step."""

import difflib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import InstructionPart
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings

from calfkit_core import transcript, turns
from calfkit_core.budget import Budget, Pricing
from calfkit_core.exceptions import fault
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.history import Cell
from calfkit_core.limits import MAX_BAD_TURNS
from calfkit_core.parts import TextPart, invalid_call_part, retry_text_part
from calfkit_core.permissions import PermissionPolicy, check_policy
from calfkit_core.run_events import AgentMessageEvent, HandoffEvent, ToolCallEvent, ToolResultEvent
from calfkit_core.topics import agent_input
from calfkit_core.transcript import RawMessage
from calfkit_worker.lifecycle import HookT
from calfkit_worker.nodes.actions import Answer, Batch, ReturnCall, TailCall
from calfkit_worker.nodes.agent_node import AgentNode
from calfkit_worker.nodes.context import SeamContext
from calfkit_worker.nodes.conversation import View
from calfkit_worker.nodes.gates import QualityGate, objection
from calfkit_worker.nodes.instructions import Instructions
from calfkit_worker.nodes.model_calls import ModelCall, read_calls
from calfkit_worker.nodes.model_faults import describe_failure
from calfkit_worker.nodes.model_turn import take_turn
from calfkit_worker.nodes.narrator import Narrator
from calfkit_worker.nodes.node import Announce, Seams, check_seam
from calfkit_worker.nodes.offers import Offer
from calfkit_worker.nodes.output import FINAL_RESULT, StructuredOutput
from calfkit_worker.nodes.results import outcome_of, problem_with, results_message
from calfkit_worker.nodes.selectors import Handoff, Messaging, refuse_repeats
from calfkit_worker.nodes.tool_errors import AgentSeamContext
from calfkit_worker.nodes.toolset import ToolChoice, Toolset
from calfkit_worker.nodes.triggers import TriggerRecord
from calfkit_worker.user_code import call_user


class StatelessAgent(AgentNode):
    """A model with tools and peers. It keeps nothing between runs.

    Args:
        name: Its identity. Clients and peers reach it by this name.
        model_client: A pydantic-ai `Model`, or its `"provider:name"`.
        final_output_type: Any type that pydantic can validate.
        model_settings: pydantic-ai's settings, which override the model's own.
        description: What other agents are told of it, in at most 512 characters.
        subscribe_topics: Public topics on which it also takes work.
        publish_topic: Where its results also go.
        tools: Tool nodes, toolbox nodes, `Tools(...)` and `Toolboxes(...)`.
        peers: `Messaging(...)` and `Handoff(...)`.
        permission: Decides each call to a tool. Default: all are allowed.
        prompt_from: Turns another producer's record into a prompt, or into `None` to skip it.
    """

    def __init__(
        self,
        name: str,
        *,
        system_prompt: str = "You are a helpful AI assistant.",
        description: str | None = None,
        subscribe_topics: str | Iterable[str] | None = None,
        publish_topic: str | None = None,
        tools: Sequence[ToolChoice] | None = None,
        model_client: Model | str,
        final_output_type: Any = str,
        model_settings: ModelSettings | Mapping[str, Any] | None = None,
        peers: Sequence[Messaging | Handoff] | None = None,
        budget: Budget | None = None,
        pricing: Pricing | None = None,
        gates: Sequence[QualityGate] = (),
        permission: PermissionPolicy | None = None,
        prompt_from: Callable[[TriggerRecord], Any] | None = None,
        before_node: Seams = None,
        after_node: Seams = None,
        on_node_error: Seams = None,
        on_callee_error: Seams = None,
        on_tool_error: Seams = None,
    ) -> None:
        super().__init__(
            name,
            description=description,
            subscribe_topics=subscribe_topics,
            publish_topic=publish_topic,
            budget=budget,
            pricing=pricing,
            prompt_from=prompt_from,
        )
        if not isinstance(model_client, Model | str):
            raise TypeError("model_client is a model client, or a string: 'provider:name'.")
        if not isinstance(system_prompt, str | None):
            raise TypeError("system_prompt is a string. To compute it, use @agent.instructions.")
        refuse_repeats((gate.name for gate in gates), "gate")
        self._system_prompt = system_prompt
        self._model = model_client
        self._settings = _checked_settings(model_settings or {})
        self._output = None if final_output_type is str else StructuredOutput(final_output_type)
        self._toolset = self._toolset_of(tools or (), peers or ())
        self._gates = list(gates)
        self._permission = None if permission is None else check_policy(permission)
        self._instructions: list[Instructions] = []
        self._add_seams(
            before_node=before_node,
            after_node=after_node,
            on_node_error=on_node_error,
            on_tool_error=on_tool_error,
            on_callee_error=on_callee_error,
        )

    def add_tools(self, *tools: ToolChoice) -> None:
        """Offer more tools, from the next turn on."""
        self._toolset = self._toolset_of([*self._toolset.choices, *tools], self._toolset.peers)

    def instructions(self, function: HookT) -> HookT:
        """Add what `function(ctx)` or `function()` returns to the system prompt, on each turn."""
        self._instructions.append(Instructions(function))
        return function

    def on_tool_error(self, seam: HookT) -> HookT:
        """Run `seam(tool_call, ctx, report)` if a call fails. A value is the call's result."""
        return self._add_seam("on_tool_error", seam)

    def _add_seam(self, name: str, seam: HookT) -> HookT:
        if name != "on_tool_error":
            return super()._add_seam(name, seam)

        async def on_callee_error(ctx: AgentSeamContext, report: ErrorReport) -> Any:
            tool_call = ctx.tool_call
            return None if tool_call is None else await call_user(seam, tool_call, ctx, report)

        check_seam(name, seam)
        super()._add_seam("on_callee_error", on_callee_error)
        return seam

    def _toolset_of(
        self, tools: Iterable[ToolChoice], peers: Iterable[Messaging | Handoff]
    ) -> Toolset:
        return Toolset(self.node_id, tools, peers, [FINAL_RESULT] if self._output else [])

    def _topic_names(self) -> list[str]:
        return [*super()._topic_names(), *(tool._topics.input for tool in self._toolset.nodes)]

    def _discovers(self) -> set[str]:
        return self._toolset.discovers()

    @asynccontextmanager
    async def _hosted(self, announce: Announce) -> AsyncIterator[Model]:
        self._model = infer_model(self._model)  # A missing key or SDK stops the start.
        # Entering renews an HTTP client that was closed, or that belongs to an earlier event loop.
        async with self._model:
            announce([])
            yield self._model

    def _describe(self, error: BaseException) -> ErrorReport:
        return describe_failure(error, self._model, self._settings)

    def _prepare(self, ctx: SeamContext) -> None:
        super()._prepare(ctx)
        results = [result for result in ctx.callee_results if result._tool_call]
        if results:
            self._say(ctx, results_message(results))
            failed = {
                r._tool_call.name for r in results if r._tool_call and outcome_of(r) != "success"
            }
            retries = ctx._scope.memo.pop("retries", {})
            if failed:
                ctx._scope.memo["retries"] = {name: retries.get(name, 0) + 1 for name in failed}

    async def _body(self, ctx: SeamContext) -> Any:
        scope = ctx._scope
        if ctx.callee_results:
            self._count_turn(ctx, problem_with(ctx.callee_results))
        self._begin_turn(scope)
        offers = await self._toolset.resolve(scope.surroundings)
        held = bool(self._gates or self._output or self._seams["after_node"])
        with Narrator(scope, held=held) as narrator:
            response = await self._ask(ctx, offers, narrator)
        scope.answer = self._say(ctx, response)
        calls = read_calls(response, offers, self._output)
        text = transcript.text_in(response)
        if not calls:
            return await self._on_text(ctx, text, narrator)
        if text.strip():
            scope.note(AgentMessageEvent, parts=[TextPart(text)])
        final = next((call for call in calls if call.is_final), None)
        handoff = next((call for call in calls if call.is_handoff and not call.problem), None)
        # An answer written beside calls to tools was written without their results.
        if final and (handoff or not any(c.offer and not c.is_handoff for c in calls)):
            feedback = await objection(self._gates, ctx, final.output)
            scope.answer += self._close(ctx, calls, final, feedback or "Accepted.")
            if feedback is None:
                return ReturnCall(ctx.state, final.output)
            narrator.discard()
            return Batch([])
        scope.answer = []
        return self._hand_off(ctx, calls, handoff) if handoff else self._call(ctx, calls)

    async def _ask(
        self, ctx: SeamContext, offers: Mapping[str, Offer], narrator: Narrator
    ) -> RawMessage:
        scope = ctx._scope
        computed = [await instructions.text(ctx) for instructions in self._instructions]
        texts = filter(None, [self._system_prompt, *computed, ctx.state.temp_instructions])
        instructions = "\n\n".join(texts).strip() or None
        view = View(self.node_id, ctx.state.message_history)
        *earlier, last = view.messages
        parameters = ModelRequestParameters(
            function_tools=[offer.definition for offer in offers.values()],
            instruction_parts=[InstructionPart(instructions)] if instructions else None,
            **(self._output.parameters if self._output else {}),
        )
        response = await take_turn(
            scope.surroundings.hosted,
            [*earlier, replace(last, instructions=instructions)],  # type: ignore[arg-type]
            dict(self._settings) or None,
            parameters,
            narrator if scope.call.progress else None,
        )
        for call in transcript.parts_of(response, "tool-call"):
            call["tool_call_id"] = view.fresh_id(call["tool_call_id"])
        usage = self._spend(scope, turns.usage_of(response))
        if scope.call.progress:
            made, end = turns.closing_events(response)
            for event in made:
                narrator.tell(event)
            narrator.tell(replace(end, usage=usage))
        return response

    async def _on_text(self, ctx: SeamContext, text: str, narrator: Narrator) -> Any:
        feedback: str | None
        try:
            if not text.strip():
                raise ValueError("it was empty")
            output = self._output.from_text(text) if self._output else text
        except ValueError as error:
            feedback = f"Your response was not a valid answer ({error}). Answer again."
            if self._output:
                feedback += f" Use the {FINAL_RESULT} tool, if you have it."
            self._count_turn(ctx, feedback)
        else:
            self._count_turn(ctx, None)
            if (feedback := await objection(self._gates, ctx, output)) is None:
                return ReturnCall(ctx.state, output)
        narrator.discard()
        self._say(ctx, transcript.correction(feedback))
        return Batch([])

    def _hand_off(self, ctx: SeamContext, calls: list[ModelCall], handoff: ModelCall) -> TailCall:
        target = handoff.args["name"]
        self._close(ctx, calls, handoff, f"{target} has taken over.")
        ctx._scope.note(HandoffEvent, target=target, reason=handoff.args["message"])
        return TailCall(agent_input(target), ctx.state)

    def _call(self, ctx: SeamContext, calls: list[ModelCall]) -> Batch:
        for call in calls:
            if call.is_final:
                call.problem = "Not accepted yet. Read your other calls' results, and answer again."
        retries = ctx._scope.memo.get("retries", {})
        batch = Batch([])
        for call in calls:
            args = call.written if call.problem else call.args
            ctx._scope.note(ToolCallEvent, tool_call_id=call.id, name=call.name, args=args)
            refusal = call.problem and Answer(parts=[invalid_call_part(call.problem)], denied=True)
            batch.calls.append((call.request(retries.get(call.name, 0)), refusal or None))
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
            ctx._scope.note(ToolCallEvent, **named, args=call.written)
            refusal = [retry_text_part(reason)]
            ctx._scope.note(ToolResultEvent, **named, parts=refusal, outcome="denied")
        self._count_turn(ctx, None)
        return self._say(ctx, transcript.request(parts))

    def _count_turn(self, ctx: SeamContext, problem: str | None) -> None:
        memo = ctx._scope.memo
        in_a_row = memo.pop("bad_turns", 0) + 1
        if problem and in_a_row >= MAX_BAD_TURNS:
            message = f"The model took {in_a_row} unusable turns in a row. The last: {problem}"
            raise fault(FaultTypes.AGENT_SELF_RETRY_EXHAUSTED, message)
        if problem:
            memo["bad_turns"] = in_a_row


Agent = StatelessAgent
"""Another name for `StatelessAgent`."""


def _checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    # Each provider adds settings of its own, so only a near miss is known to be a mistake.
    known = ModelSettings.__annotations__
    for name in settings.keys() - known.keys():
        if close := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.88):
            raise TypeError(f"model_settings has no {name!r}. Did you mean {close[0]!r}?")
    return dict(settings)
