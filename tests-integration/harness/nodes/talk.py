"""A desk that does as its prompt says, for tests of conversations."""

from collections import Counter

from calfkit import Agent, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from harness.control import Hold, consult, hand_off


class Desk:
    """A prompt such as `refund+ship, refund` makes two rounds of calls, and `>billing` hands off.

    Any other is answered with the prompts so far. Names in `broken` raise, and those in `held`
    wait for `hold`.
    """

    def __init__(self):
        self.runs, self.broken, self.held, self.hold = Counter(), set(), set(), Hold()
        self.asked = []
        self.tools = [self._tool("refund", repeat_safe=False), self._tool("ship")]

    def nodes(self, **options):
        return [self.agent("desk", **options), *self.tools]

    def agent(self, name, **options):
        async def respond(request):
            self.asked.append(request)
            prompts = [n for n, m in enumerate(request.messages) if is_prompt(m)] or [0]
            done = sum(bool(m.tool_calls) for m in request.messages[prompts[-1] :])
            plans = request.messages[prompts[-1]].content.split(" then ")
            rounds = plans[0 if name == "desk" else -1].split(", ")
            if done < len(rounds) and all(calls := list(map(_call, rounds[done].split("+")))):
                return calls
            await self._pass(name)
            return "|".join(request.messages[n].content for n in prompts)

        return Agent(name, model_client=ScriptedModel(respond), tools=self.tools, **options)

    def _tool(self, name, **options):
        @agent_tool(name=name, **options)
        async def work() -> str:
            await self._pass(name)
            self.runs[name] += 1
            return f"{name} done"

        return work

    async def _pass(self, name):
        if name in self.held:
            await self.hold()
        if name in self.broken:
            raise ValueError(f"{name} is down.")


def is_prompt(message):
    return message.role == "user" and not message.content.startswith("[")


def _call(word):
    peers = {">": hand_off, "?": consult}
    if word[0] in peers:
        return peers[word[0]](word[1:])
    return word in ("refund", "ship") and tool_call(word)


async def said(chat, role=None):
    """What a conversation holds, or what it holds from one role."""
    messages = (await chat.history(timeout=30)).to_messages()
    return [m.content for m in messages if m.content and role in (None, m.role)]


def compacted(broker, prefix="calf.journal."):
    """What compaction would leave of the topics with this prefix, as one string of bytes."""
    logs = [log for place, log in broker.logs.items() if place.topic.startswith(prefix)]
    latest = [{record.key: record.value for record in log.records} for log in logs]
    return b"\n".join(value for values in latest for value in values.values() if value)
