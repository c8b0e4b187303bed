"""Conversations, under the same faults. Each answer says what its model was shown."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model

from calfkit import (
    Agent,
    Handoff,
    MeshUnavailableError,
    NodeFaultError,
    RunNotResumableError,
    agent_tool,
)
from calfkit.models import History
from calfkit_core.formats.topics import JOURNAL, agent_input
from simulation.ledger import Ledger
from simulation.network import Host
from simulation.nodes import world
from simulation.people import insist
from simulation.world import World

_PATIENCE = 400
_SAID = "said:"


def prompts_in(messages):
    texts = (message.content for message in messages if message.role == "user")
    return [text.removeprefix(_SAID) for text in texts if text.startswith(_SAID)]


@agent_tool(repeat_safe=False)
async def pay(turn: str) -> str:
    here = world()
    here.ledger.payers.add(turn)
    await asyncio.sleep(here.effort())
    if here.random.random() < 0.2:
        raise RuntimeError(turn)
    return "paid"


class Recaller(Model):
    model_name = system = "recaller"

    async def request(self, messages, model_settings, model_request_parameters):
        here, seen = world(), prompts_in(History(messages).to_messages())
        await asyncio.sleep(here.effort())
        odds = {"answer": 6, "pay": 3, "fail": 1, "hand off": messages[-1].instructions == "desk"}
        match here.random.choices([*odds], [*odds.values()])[0]:
            case "pay":
                return ModelResponse([ToolCallPart("pay", {"turn": seen[-1]}, "call_0")])
            case "hand off":
                arguments = {"name": "expert", "message": "Yours."}
                return ModelResponse([ToolCallPart("handoff_to_agent", arguments, "call_0")])
            case "fail":
                raise RuntimeError("The model is broken.")
        return ModelResponse([TextPart(json.dumps(seen))])


@cache
def chat_nodes():
    options = {"model_client": Recaller(), "tools": [pay]}
    desk = Agent("desk", system_prompt="desk", peers=[Handoff("expert")], **options)
    return [desk, Agent("expert", **options), pay]


class ChatLedger(Ledger):
    """The order of a conversation is that in which its calls first landed."""

    def __init__(self, now, trace):
        super().__init__(now, trace)
        self.journals = SimpleNamespace(on_append=self.on_send, on_acknowledged=self.on_send)
        self.order = defaultdict(dict)
        self.answers, self.payers, self.resumed = {}, set(), set()

    def on_send(self, *_):
        pass

    def on_landed(self, host, partition, offset, key, value, headers):
        if partition.topic == agent_input("desk"):
            call = json.loads(value)
            if (ref := call.get("conversation")) and ref.get("action") != "read":
                self.order[ref["id"]].setdefault(call["correlation_id"], ref.get("action"))
        elif partition.topic.startswith("inbox") and (reply := json.loads(value)).get("parts"):
            name, seen = reply["correlation_id"], json.loads(reply["parts"][0]["text"])
            self.check(self.answers.setdefault(name, seen) == seen, "one outcome", name)

    def check_view(self, conversation, seen, until=None):
        """`seen` must have each earlier turn that left a mark, once and in order."""
        earlier = []
        for name, action in self.order[conversation].items():
            earlier = [] if action else [*earlier, name]
            if name == until:
                break
        # One that is resumed may go to the back of the queue.
        fixed = [name for name in seen if name not in self.resumed]
        marked = self.answers.keys() | self.payers
        due = [n for n in earlier if n in fixed or (n in marked and n not in self.resumed)]
        is_right = len(set(seen)) == len(seen) and (until in self.resumed or fixed == due)
        self.check(is_right, "turns in order", f"{until or conversation} saw {seen}, not {due}")


class ChatWorld(World):
    flags = "--chats --trace"

    def __init__(self, seed):
        super().__init__(seed)
        self.ledger, self.nodes = ChatLedger(self.now, self.trace), chat_nodes()
        self._host = Host(self, "caller")
        self._tasks = []

    def callers(self):
        self._clients = [self.client(self._host, inbox_topic=f"inbox{n}") for n in range(2)]
        for name in ("ada", "bob")[: self.random.randint(1, 2)]:
            self._tasks.append(self._host.spawn(self._talk(name)))

    def _chat(self, name):
        return self.random.choice(self._clients).agent("desk").conversation(name)

    async def _talk(self, name):
        async with asyncio.TaskGroup() as group:
            for number in range(self.random.randint(2, 6)):
                await asyncio.sleep(self.random.uniform(0, self.random.choice([0, 1, 8])))
                if self.random.random() < 0.12:
                    group.create_task(self._erase(name))
                else:
                    run = f"{name}{number}"
                    group.create_task(self._follow(run, await self._start(name, run)))

    def _start(self, name, run):
        chat, deadline = self._chat(name), self.random.choice([None, None, None, 6])
        return insist(lambda: chat.start(_SAID + run, correlation_id=run, deadline=deadline))

    async def _erase(self, name):
        await insist(self._chat(name).erase)
        self.note("erase", name)

    async def _follow(self, run, handle):
        if self.random.random() < 0.2:
            await asyncio.sleep(self.random.uniform(0, 5))
            await insist(handle.cancel)
        with suppress(NodeFaultError, MeshUnavailableError):
            return await handle.result()
        self.note("turn failed", run)
        if self.random.random() < 0.4:
            self.ledger.resumed.add(run)
            with suppress(NodeFaultError, RunNotResumableError, MeshUnavailableError):
                await (await self._clients[0].runs.resume(run)).result()
                self.note("turn resumed", run)
        return None

    async def reckon(self, callers):
        ledger = self.ledger
        _, left = await asyncio.wait(self._tasks, timeout=_PATIENCE)
        ledger.check(not left, "every run ends", "a caller is still waiting")
        if not left:
            await asyncio.gather(*self._tasks)
            await asyncio.sleep(max(self.last_write_due - self.loop.time(), 0) + 60)
            await asyncio.wait_for(self._host.spawn(self._read_and_erase()), _PATIENCE)
            seen = ledger.seen  # What a late retry brought back goes with the next takeover.
            if seen["late retry"] or (seen["lost acknowledgement"] and seen["stale owner"]):
                for host in list(self.workers):
                    self.crash(host)
            await asyncio.sleep(90)
            for place, log in self.broker.logs.items():
                live = {record.key: record.value for record in log.records}.values()
                has_text = any(_SAID.encode() in value for value in live if value)
                is_journal = place.topic.startswith(JOURNAL)
                ledger.check(not (is_journal and has_text), "erased for good", place)
        for host in self.workers:
            host.dead = True

    async def _read_and_erase(self):
        for name, order in self.ledger.order.items():
            history = await insist(self._chat(name).history)
            self.ledger.check_view(name, prompts_in(history.to_messages()))
            for run in order.keys() & self.ledger.answers:
                self.ledger.check_view(name, self.ledger.answers[run], run)
            await insist(self._chat(name).erase)
