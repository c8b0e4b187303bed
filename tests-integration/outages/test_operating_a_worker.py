"""A worker with default settings, while its topics and its broker change under it."""

import asyncio
import shutil

import aiokafka
import pytest

from calfkit import Client, StatelessAgent, Worker, agent_tool, consumer
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.broker.transport import TopicSpec
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from harness import eventually, unique
from harness.brokers.other_systems import add_partitions, admin_of
from harness.control import results_in
from harness.kafka import KafkaBroker


class Desk:
    """An agent with a tool, which reads one topic and publishes to another, and its listener."""

    def __init__(self, broker):
        self.broker = broker
        self.name, self.tickets, self.answers = unique("desk"), unique("tickets"), unique("answers")
        self.published = []

        async def look_up() -> str:
            return "found"

        def respond(request):
            prompt = request.messages[0].content
            if prompt == "Fail":
                raise KeyError("no such order")
            return prompt if results_in(request) else tool_call(tool.name)

        tool = agent_tool(look_up, name=unique("look_up"))
        agent = StatelessAgent(
            self.name,
            model_client=ScriptedModel(respond),
            tools=[tool],
            subscribe_topics=self.tickets,
            publish_topic=self.answers,
            prompt_from=lambda record: record.text(),
        )
        listen = consumer(name=unique("listener"), subscribe_topics=self.answers)
        self.nodes = [agent, tool, listen(lambda ctx: self.published.append(ctx.output))]

    def client(self):
        return Client.connect(self.broker.address)

    def worker(self, **options):
        return Worker(self.client(), self.nodes, **options)

    async def make_topics(self, *topics, may_exist=False):
        async with self.client() as client:
            transport = connection_of(client).transport
            await transport.start()
            specs = [TopicSpec(topic, 1, 1, {}) for topic in topics]

            async def are_made():
                return not (await transport.create(specs, 30_000)).existing or may_exist

            await eventually(are_made)

    async def delete(self, topic):
        async with admin_of(self.broker) as admin:
            await admin.delete_topics([topic])

    async def file(self, word, count):
        texts = [f"{word} {n}" for n in range(count)]
        async with aiokafka.AIOKafkaProducer(bootstrap_servers=self.broker.address) as producer:
            for text in texts:
                await producer.send_and_wait(self.tickets, text.encode(), text.encode())
        return texts

    async def expect(self, texts):
        await eventually(lambda: set(texts) <= set(self.published), timeout=90)
        assert len(self.published) == len(set(self.published))

    async def check_that_it_answers(self, word):
        prompts = [f"{word} {n}" for n in range(16)]
        async with self.client() as client:
            runs = [client.agent(self.name).execute(each, timeout=90) for each in prompts]
            assert [result.output for result in await asyncio.gather(*runs)] == prompts


async def open_desk(broker):
    desk = Desk(broker)
    await desk.make_topics(desk.tickets, desk.answers)
    return desk


def is_well(worker):
    return worker.health().ready and not worker.health().problems


@pytest.mark.parametrize("change", ["gains partitions", "is made anew"])
async def test_every_record_runs_after_its_topic_changes_with_the_agent_down_or_up(
    kafka_broker, change
):
    desk = await open_desk(kafka_broker)

    async def make_change(partitions):
        if change == "gains partitions":
            await add_partitions(kafka_broker, [desk.tickets], partitions)
        else:
            await desk.delete(desk.tickets)
            await desk.make_topics(desk.tickets)

    async with desk.worker():
        await desk.expect(await desk.file("before", 10))
    await make_change(4)
    waiting = await desk.file("while down", 40)
    async with desk.worker():
        await desk.expect(waiting)
        await make_change(8)
        await desk.expect(await desk.file("while up", 60))


async def test_agent_goes_on_where_it_was_when_kafka_has_forgotten_its_group(tmp_path):
    quick = {"offsets.retention.minutes": 1, "offsets.retention.check.interval.ms": 1000}
    with KafkaBroker(tmp_path, quick) as broker:
        desk = await open_desk(broker)
        async with desk.worker():
            await desk.expect(await desk.file("before", 5))
        waiting = await desk.file("meanwhile", 5)
        async with admin_of(broker) as admin:

            async def is_forgotten():
                return not await admin.list_consumer_group_offsets(f"{desk.name}.forward")

            assert not await is_forgotten()
            await eventually(is_forgotten, timeout=120)
        async with desk.worker():
            await desk.expect(waiting)


async def test_worker_serves_on_as_its_own_topics_vanish_and_grow(kafka_broker):
    desk = await open_desk(kafka_broker)
    own = f"agent.{desk.name}.private"
    async with desk.worker() as worker:
        for topic in ("calf.cancellations", f"calf.journal.{desk.name}", f"{own}.return"):
            await desk.delete(topic)
            await desk.check_that_it_answers(f"without {topic}")
        await add_partitions(kafka_broker, [f"{own}.input"], 7)
        await desk.check_that_it_answers("wider")
        await eventually(lambda: is_well(worker), timeout=60)


@pytest.mark.timeout(400)
async def test_worker_is_live_through_an_outage_and_serves_a_broker_that_came_back_empty(
    private_broker,
):
    broker = private_broker
    desk = await open_desk(broker)
    async with desk.worker() as worker:
        await desk.expect(await desk.file("before", 10))
        broker.kill()
        await eventually(lambda: not worker.health().ready, timeout=60)
        if broker.name == "kafka":  # The other keeps nothing on disk.
            shutil.rmtree(broker.folder / "data")
            await asyncio.to_thread(broker.format)
        assert worker.health().live and desk.name in worker.health().problems[0]
        await broker.start()
        await desk.make_topics(desk.tickets, desk.answers, may_exist=True)
        await desk.expect(await desk.file("after", 60))
        await desk.check_that_it_answers("called")
        await eventually(lambda: is_well(worker), timeout=60)


async def test_fault_after_its_sender_has_closed_is_a_dead_letter(kafka_broker):
    desk = await open_desk(kafka_broker)
    async with desk.worker():
        pass
    async with desk.client() as client:
        await client.agent(desk.name).send("Fail", correlation_id=desk.name)
    async with desk.client() as client, desk.worker():

        async def letters():
            found = await read_dead_letters(connection_of(client).transport)
            return [letter for letter in found if letter.record.key == desk.name.encode()]

        [letter] = await eventually(letters)
    assert letter.cause.report.exception.type == "KeyError"
