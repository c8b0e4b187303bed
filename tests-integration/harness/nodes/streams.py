"""An agent that labels orders, and the topics on either side of it, on a broker in memory."""

import json
from collections import Counter, defaultdict

from calfkit import Agent, Start
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.broker.transport import TopicPartition, partition_of
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from harness.control import results_in
from harness.waiting import eventually


async def start_of(record):
    return Start(record.text(), deps={"id": record.text()})


async def labelled(ctx):
    return {"id": ctx.deps["id"], "label": ctx.output}


def prompt_in(request):
    return [message.content for message in request.messages if message.role == "user"][-1]


def refunds(*orders):
    """A model that calls `refund` once for these orders."""

    def respond(request):
        wants = prompt_in(request) in orders and not results_in(request)
        return tool_call("refund") if wants else "ok"

    return respond


def labeller(respond=lambda request: "ok", name="desk", **options):
    usual = {
        "subscribe_topics": "orders",
        "prompt_from": start_of,
        "publish_topic": "labels",
        "publish_as": labelled,
    }
    return Agent(name, model_client=ScriptedModel(respond), **usual | options)


class Shop:
    """Writes and reads as other systems would. An order `"a1"` has the key `a`."""

    def __init__(self, client):
        self._transport = connection_of(client).transport
        self.broker = self._transport.broker

    def order(self, *ids, keyed=True, topic="orders"):
        for each in ids:
            number = partition_of(each[:1].encode(), len(self.broker.partitions(topic)))
            key = each[:1].encode() if keyed else None
            self.broker.append(TopicPartition(topic, number), key, each.encode(), [("by", b"web")])

    def records(self, topic="labels"):
        return [r for p, log in self.broker.logs.items() if p.topic == topic for r in log.records]

    def labels(self):
        """The ids that were published under each key, in their order."""
        by_key = defaultdict(list)
        for record in self.records():
            by_key[record.key and record.key.decode()].append(json.loads(record.value)["id"])
        return dict(by_key)

    async def published(self, count, topic="labels"):
        return await eventually(lambda: len(found := self.records(topic)) >= count and found)

    async def dead_letters(self, count=1):
        async def enough():
            letters = await read_dead_letters(self._transport)
            return len(letters) >= count and [letters]

        return (await eventually(enough))[0]


class Overlaps:
    """Counts the runs of each key that are under way, and keeps the most that ever were."""

    def __init__(self):
        self.most = Counter()
        self._now = Counter()

    def enter(self, key):
        self._now[key] += 1
        self.most[key] = max(self.most[key], self._now[key])

    def leave(self, key):
        self._now[key] -= 1


def ids(key, count):
    return [f"{key}{n}" for n in range(count)]
