"""What the shop's scripted models say. They go by a few words of the last prompt."""

import asyncio
import json
import random
import re
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from calfkit_worker.testing.model import ScriptedModel, ScriptedRequest, tool_call

_HELP = """Hello! I am a **scripted** model, so I know only a few requests. Try one:

| Say | And see |
|---|---|
| Refund order A-1042 | A tool call that waits for your **approval** |
| Where is order A-1042? | A tool that fails once, and is **retried** |
| Pick up order A-1042 | A run that fails, and can be **resumed** |
| Was I charged twice? | A **consult** of `billing` |
| I want to complain | A **handoff** to `complaints` |
"""


class Turn(NamedTuple):
    prompt: str
    results: list[str]
    """Of the calls since the prompt."""

    @property
    def order(self) -> str:
        named = re.search(r"\b[A-Z]-\d+", self.prompt.upper())
        return named[0] if named else "A-1042"

    def has(self, words: str) -> bool:
        return bool(re.search(words, self.prompt, re.IGNORECASE))


def model(script: Callable[[Turn], Any]) -> ScriptedModel:
    """It takes a moment to think, and streams a word at a time."""

    async def respond(request: ScriptedRequest) -> Any:
        scripted.requests.clear()
        await asyncio.sleep(random.uniform(0.2, 0.7))
        last = max(n for n, message in enumerate(request.messages) if message.role == "user")
        results = [m.content for m in request.messages[last:] if m.role == "tool"]
        return script(Turn(request.messages[last].content, results))

    async def slowly(*request: Any) -> AsyncIterator[Any]:
        async for piece in at_once(*request):
            await asyncio.sleep(0.02)
            yield piece

    scripted = ScriptedModel(respond)
    at_once: Any = scripted.stream_function
    scripted.stream_function = slowly
    return scripted


def desk(turn: Turn) -> Any:
    if turn.has("refund|money back"):
        return _refund(turn)
    if turn.results:
        return f"About order **{turn.order}**:\n\n> {turn.results[-1]}\n\nIs there anything else?"
    if turn.has("complain|manager"):
        return tool_call("handoff_to_agent", name="complaints", message="The customer is unhappy.")
    if turn.has("charged|invoice"):
        question = f"What was paid for order {turn.order}?"
        return ["I will ask billing.", tool_call("message_agent", name="billing", message=question)]
    if turn.has("pick|return"):
        return ["I will book a courier.", tool_call("book_pickup", order_id=turn.order)]
    if turn.has("where|parcel|track"):
        return ["I will ask the carrier.", tool_call("track_parcel", order_id=turn.order)]
    return _HELP


def _refund(turn: Turn) -> Any:
    if not turn.results:
        return ["Let me look at that order.", tool_call("lookup_order", order_id=turn.order)]
    order = json.loads(turn.results[0])
    if len(turn.results) == 1:
        call = tool_call("issue_refund", order_id=turn.order, amount=order["paid"])
        return [
            f"That is the **{order['item'].lower()}**. A colleague must approve a refund.",
            call,
        ]
    if not turn.results[-1].startswith("Refunded"):
        return "I am sorry: the refund was **not approved**."
    return (
        f"**{turn.results[-1]}**\n\n- It goes back to the card that you paid with.\n"
        f"- It should show within *three working days*.\n- Your reference is `RF-{turn.order}`."
    )


def billing(turn: Turn) -> Any:
    if not turn.results:
        return tool_call("find_invoice", order_id=turn.order)
    return f"Nothing was paid twice. {turn.results[-1]}"


def complaints(turn: Turn) -> str:
    return "I am sorry that we let you down. I have opened a case, and **will call you today**."


def triage(turn: Turn) -> str:
    return "urgent" if turn.has("down|cannot") else "routine"
