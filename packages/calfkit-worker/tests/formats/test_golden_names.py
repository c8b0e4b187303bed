"""Opens what a release finds again by name: topics, groups, keys, derived ids and commits.

`namespace.v2.jsonl` holds the topics that `Staging.serve` left. `groups.v1.jsonl` holds its groups,
and a commit with a topic's id and one without.
"""

import json
import re

import pytest
from aiokafka.structs import OffsetAndMetadata

from calfkit import Agent, Schedule, Worker, agent_tool, consumer
from calfkit.testing import ScriptedModel
from calfkit_client.broker.kafka.commits import commit_of, is_of_another_log
from calfkit_client.broker.kafka.protocol import TopicLayout
from calfkit_client.broker.transport import TopicInfo
from calfkit_client.client import connection_of
from calfkit_client.inbox import leases
from harness import eventually
from harness.control import neighbour, output_of, produce, records_in
from harness.samples.golden import client_of, empty_client, in_topic, records_of

UNIQUE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Staging:
    def __init__(self):
        self.asked, self.audited = [], []

        @agent_tool
        async def weigh() -> int:
            return 2

        @consumer(subscribe_topics="labels")
        def audit(ctx) -> None:
            self.audited.append(ctx.output)

        desk = Agent(
            "desk",
            model_client=ScriptedModel(self._answer),
            tools=[weigh],
            subscribe_topics="questions",
        )
        labeller = Agent(
            "labeller",
            model_client=ScriptedModel(self._answer),
            subscribe_topics="orders",
            prompt_from=lambda record: record.text(),
            publish_topic="labels",
            publish_as=lambda ctx: {"label": ctx.output},
        )
        digest = Schedule("digest", agent="desk", prompt="Sum up.", cron="0 7 * * *")
        self.nodes = [desk, labeller, weigh, audit, digest]

    def _answer(self, request):
        self.asked.append(prompt := request.messages[-1].content)
        return f"Re: {prompt}"

    async def serve(self, client):
        """Return the records and groups as they are while its worker and a second client run."""
        async with Worker(client, self.nodes), neighbour(client) as unnamed:
            await (await ask(client)).result(timeout=30)
            await unnamed.agent(topic="questions").execute("Open?", correlation_id="question")
            await produce(client, "orders", b"kettle", b"ada")
            await eventually(lambda: self.audited)
            await connection_of(client).cancel("given-up")
            return records_of(client), sorted(connection_of(client).broker.broker.groups)


def ask(client):
    return client.agent("desk").start("Hello?", correlation_id="order-7", deps={"tenant": "acme"})


def names_in(records):
    """Timing decides a journal's keys, and whether a step is slow enough for a row."""
    return {
        UNIQUE.sub("<id>", json.dumps([record["topic"], key, record["headers"]]))
        for record in records
        for key in ["" if ".calf.journal." in record["topic"] else record["key"]]
        if record["topic"] != "staging.calf.runs.steps"
    }


def ids_in(records):
    values = [json.loads(r["value"]) for r in records if (r["value"] or "").startswith("{")]
    fields = "correlation_id", "frame_id", "digest"
    return {(name, value[name]) for value in values for name in fields if name in value}


@pytest.fixture
def records(golden):
    return golden("namespace.v2.jsonl")


async def test_names_keys_headers_and_ids_are_written_as_they_were(records, golden):
    async with empty_client("staging") as client:
        now, groups = await Staging().serve(client)
    assert names_in(now) == names_in(records)
    assert ids_in(now) == ids_in(records)
    assert groups == [line["group"] for line in golden("groups.v1.jsonl") if "group" in line]


async def test_a_namespace_finds_its_runs_and_its_place_in_a_topic(records):
    staging = Staging()
    async with client_of(records, namespace="staging") as client, Worker(client, staging.nodes):
        assert await output_of(await ask(client)) == "Re: Hello?"
        await produce(client, "orders", b"teapot", b"ada")
        await eventually(lambda: staging.audited)
    assert (staging.asked, staging.audited) == (["teapot"], [{"label": "Re: teapot"}])


@pytest.mark.parametrize(("namespace", "asked"), [("staging", ["Open?"]), ("", [])])
async def test_a_call_on_a_users_topic_is_for_the_namespace_in_its_header(
    records, namespace, asked
):
    staging = Staging()
    async with client_of(in_topic(records, "questions"), namespace=namespace) as client:
        backlog = {"auto_offset_reset": "earliest"}
        async with Worker(client, staging.nodes, extra_subscribe_kwargs=backlog):
            await client.agent(topic="questions").execute("Last?", timeout=30)
    assert staging.asked == [*asked, "Last?"]


async def test_an_inbox_is_found_by_its_lease(records, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_EVERY", 0)
    [inbox] = {record["key"] for record in in_topic(records, "staging.calf.inboxes")}
    async with client_of(records, seconds_later=3600, namespace="staging") as client:
        assert await records_in(client, inbox)
        assert await connection_of(client).leases.remove_abandoned() == [inbox]
        assert not await records_in(client, inbox)


def test_a_commit_is_tied_to_its_topic_as_it_was(golden):
    def topic(topic_id):
        return TopicLayout(TopicInfo(1, 1, topic_id), {}, is_whole=True)

    marked, plain = [line for line in golden("groups.v1.jsonl") if "metadata" in line]
    for line in marked, plain:
        commit = OffsetAndMetadata(line["offset"], line["metadata"])
        assert commit_of(line["offset"], line["topic_id"]) == commit
        assert not is_of_another_log(commit, topic(line["topic_id"]))
        assert is_of_another_log(commit, topic("0" * 31 + "2")) == (line is marked)
