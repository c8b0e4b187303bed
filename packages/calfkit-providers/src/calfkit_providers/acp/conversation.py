"""Prompts to an agent, and the answers to its requests for permission."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from acp import Agent, schema

from calfkit_core.events import BackendEvent, PermissionRequest, Usage
from calfkit_core.logs import get_logger
from calfkit_core.permissions import PermissionPolicy, decide
from calfkit_core.redaction import redact
from calfkit_providers.acp.turn import Turn, choose, tokens_of

logger = get_logger("acp")

_MAX_RESUMES = 3
_RESUME = "Go on without it, or say what you could not do."
# Agents take a prompt that starts so for a command or a skill, such as /logout.
_COMMAND = re.compile(r"[\s\ufeff]*[/$]")


@dataclass
class _Question:
    """An agent's request for permission. The answer is an option's id, or `None` for none."""

    call: schema.ToolCallUpdate
    options: list[schema.PermissionOption]
    meta: dict[str, Any]
    answer: asyncio.Future[str | None]


@dataclass
class _Denial:
    request: PermissionRequest
    reason: str


class Conversation:
    """The protocol's client. It offers no files or terminals, so agents use their own.

    The SDK calls it from tasks of its own. Those calls only queue, and `play` takes them in order.
    """

    def __init__(self, policy: PermissionPolicy) -> None:
        self.session_id = ""
        self._policy = policy
        self._may_interrupt = True
        self._inbox: asyncio.Queue[object] | None = None
        self._untold: list[_Denial] = []
        self._open: set[asyncio.Future[str | None]] = set()
        self._cost_usd = 0.0

    def on_connect(self, agent: Agent) -> None:
        self._agent = agent

    async def session_update(self, update: object, **_: Any) -> None:
        if isinstance(update, schema.SessionUpdateNotice):
            level = logging.INFO if update.severity == "info" else logging.WARNING
            text = redact(f"{update.title} {update.description or ''}".strip())
            logger.log(level, "The coding agent notes: %r", text)
        elif self._inbox is not None:
            self._inbox.put_nowait(update)

    async def request_permission(
        self, tool_call: schema.ToolCallUpdate, options: list[schema.PermissionOption], **meta: Any
    ) -> schema.RequestPermissionResponse:
        chosen = None
        if self._inbox is not None:
            question = _Question(tool_call, options, meta, asyncio.Future())
            self._open.add(question.answer)
            question.answer.add_done_callback(self._open.discard)
            self._inbox.put_nowait(question)
            chosen = await question.answer
        if chosen is None:
            return schema.RequestPermissionResponse(
                outcome=schema.DeniedOutcome(outcome="cancelled")
            )
        outcome = schema.AllowedOutcome(outcome="selected", option_id=chosen)
        return schema.RequestPermissionResponse(outcome=outcome)

    async def auth_status_update(self, **_: Any) -> None:
        """Codex sends this unasked, and the SDK logs an error unless it is taken."""

    async def play(self, turn: Turn, text: str) -> AsyncGenerator[BackendEvent, None]:
        """Send `text`, and yield the turn's events until the agent stops.

        An answer to a question cannot hold a reason. So a denial interrupts the agent, where
        that harms no other call, and the next prompt gives the reason and lets it go on.
        """
        if _COMMAND.match(text):
            text = f"[user] {text}"
        for resumes in range(1 + _MAX_RESUMES):
            self._may_interrupt = resumes < _MAX_RESUMES
            reasons, self._untold = list(map(_explain, self._untold)), []
            blocks = [schema.TextContentBlock(type="text", text=t) for t in [*reasons, text]]
            reply = asyncio.create_task(self._agent.prompt(self.session_id, [*blocks]))
            async with aclosing(self._listen(turn, reply)) as events:
                async for event in events:
                    yield event
            response = reply.result()
            turn.stop_reason = response.stop_reason
            if response.usage:
                turn.spend(tokens_of(response.usage))
            if not (response.stop_reason == "cancelled" and self._untold):
                return
            text, turn.new_paragraph = _RESUME, True

    async def _listen(
        self, turn: Turn, reply: asyncio.Task[schema.PromptResponse]
    ) -> AsyncGenerator[BackendEvent, None]:
        inbox = self._inbox = asyncio.Queue()
        reply.add_done_callback(inbox.put_nowait)
        deciding: list[asyncio.Task[None]] = []
        try:
            while (item := await inbox.get()) is not reply:
                if isinstance(item, _Question):
                    calls, request = turn.ask(item.call, item.options, item.meta)
                    for call in calls:
                        yield call
                    # Started from here, the policy has the context of whoever reads the turn.
                    deciding.append(self._decide(turn, request, item.answer, inbox))
                else:
                    for event in self._translate(turn, item):
                        yield event
        finally:
            self._inbox = None
            while not inbox.empty():
                if isinstance(late := inbox.get_nowait(), _Question):
                    late.answer.cancel()
            for task in [reply, *deciding]:
                task.cancel()
            await asyncio.gather(reply, *deciding, return_exceptions=True)

    def _decide(
        self,
        turn: Turn,
        request: PermissionRequest,
        answer: asyncio.Future[str | None],
        inbox: asyncio.Queue[object],
    ) -> asyncio.Task[None]:
        async def settle() -> None:
            option_id, reason = choose(request, await decide(self._policy, request))
            if reason is not None:
                inbox.put_nowait(_Denial(request, reason))
                # An interruption selects no option, so a lasting rejection goes without one.
                lasts = any(
                    o.option_id == option_id and o.kind == "reject_always" for o in request.options
                )
                is_alone = self._open == {answer} and not turn.is_busy_besides(request)
                if self._may_interrupt and is_alone and not lasts:
                    await self._agent.cancel(self.session_id)
                    # After a cancel, the protocol has every open question answered "cancelled".
                    for unanswered in list(self._open):
                        _leave_unanswered(unanswered)
            if not answer.done():
                answer.set_result(option_id)

        task = asyncio.create_task(settle())
        # The turn may end before the policy answers, and the agent may withdraw its question.
        task.add_done_callback(lambda _: _leave_unanswered(answer))
        answer.add_done_callback(lambda _: task.cancel())
        return task

    def _translate(self, turn: Turn, item: object) -> Iterator[BackendEvent]:
        match item:
            case _Denial(request, reason):
                self._untold.append(item)
                yield from turn.deny(request, reason)
            case schema.UsageUpdate(cost=schema.Cost(currency="USD", amount=so_far)):
                turn.spend(Usage(cost_usd=max(0.0, so_far - self._cost_usd)))
                self._cost_usd = so_far
            case _:
                yield from turn.update(item)


def _leave_unanswered(answer: asyncio.Future[str | None]) -> None:
    if not answer.done():
        answer.set_result(None)


def _explain(denial: _Denial) -> str:
    what = denial.request.detail.get("title", denial.request.tool)
    return f"Your tool call {what!r} was denied. The reason: {denial.reason}"
