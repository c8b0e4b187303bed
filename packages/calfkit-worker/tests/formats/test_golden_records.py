"""Opens what the schemas do not describe: keys, headers, tokens, pieces, and marks in free fields.

`records.v2.jsonl` holds the topics that the nodes of `Office` left. Its pieces are cut small, and
its topic `tokens` stands for the system to which `sign` gave its completion token.
"""

import json
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, SecretStr, model_validator
from pydantic_ai import CallDeferred, ModelRetry, PromptedOutput

from calfkit import Agent, FaultTypes, Worker, agent_tool, consumer
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from calfkit_client.timeline.words import read_traces
from calfkit_core.content.parts import is_invalid_call
from calfkit_core.formats.run_rows import Excerpt
from calfkit_server.service.transcripts import messages_of
from harness import eventually
from harness.control import fault_of, output_of, produce, records_in, results_in
from harness.samples.golden import client_of, in_topic


class Account(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    pin: SecretStr
    note: str = Field("", exclude=True)
    branch: str = "main"
    _summary: str = PrivateAttr("")

    @model_validator(mode="after")
    def summarise(self):
        self._summary = f"{self.cents} {self.note}".strip()
        return self


class Office:
    def __init__(self, records=None, client=None):
        self.client = client or client_of(records)
        self.accounts, self.labelled, self.is_mended = [], [], True

        @agent_tool
        async def sign(ctx, pages: int) -> str:
            await produce(self.client, "tokens", ctx.completion_token.encode())
            raise CallDeferred

        @consumer(subscribe_topics="accounts", agent_output_type=Account)
        def audit(ctx) -> None:
            self.accounts.append(ctx.output)

        self.audit, self.sign = audit, sign
        self.bank = Agent(
            "bank",
            model_client=ScriptedModel(['{"cents": 5, "pin": "1234", "note": "overdrawn"}']),
            final_output_type=PromptedOutput(Account),
            publish_topic="accounts",
        )
        self.deals = Agent("deals", model_client=ScriptedModel(self._negotiate), tools=[sign])
        self.desk = Agent("desk", model_client=ScriptedModel(lambda r: r.messages[-1].content))
        self.desk.output_validator(self._mask)
        self.labeller = Agent(
            "labeller",
            model_client=ScriptedModel(lambda request: f"Label of {request.messages[-1].content}"),
            subscribe_topics="orders",
            prompt_from=self._read_order,
            publish_topic="labels",
            publish_as=lambda ctx: {"label": ctx.output},
        )

    def _negotiate(self, request):
        if len(results := results_in(request)) < 2:
            return tool_call("sign", pages=2 if results else "two")
        return results[-1]

    def _mask(self, text):
        if text == "Hello.":
            raise ModelRetry("Say that the code is secret.")
        return text.replace("secret", "***")

    def _read_order(self, record):
        self.labelled.append(record.text())
        if record.text() == "torn" and not self.is_mended:
            raise ValueError("It is torn.")
        return record.text()


@pytest.fixture
def records(golden):
    return golden("records.v2.jsonl")


@pytest.fixture
async def office(records):
    office = Office(records)
    async with office.client:
        yield office


async def test_a_callers_snapshot_gives_back_what_the_json_hides(office):
    account = await output_of(await office.client.attach("account", output_type=Account))
    assert (account.cents, account.pin.get_secret_value()) == (500, "1234")
    assert (account.note, account._summary) == ("overdrawn", "500 overdrawn")
    assert account.model_fields_set == {"cents", "pin", "note"}


async def test_what_was_withheld_from_a_snapshot_is_made_anew_by_its_reader(office, records):
    [published] = in_topic(records, "accounts")
    assert "$withheld" in json.loads(published["value"])["parts"][0]["snapshot"]
    async with Worker(office.client, [office.audit]):
        [account] = await eventually(lambda: office.accounts)
    assert (account.cents, account.note, account._summary) == (500, "", "500")


@pytest.mark.parametrize(
    ("agent", "shown"),
    [("desk", ["Hello.", "Say that the code is ***.\nAnswer again."]), ("bank", ["My account?"])],
)
async def test_a_history_shows_a_caller_only_the_output_that_it_got(office, agent, shown):
    async with Worker(office.client, [getattr(office, agent)]):
        history = await office.client.agent(agent).conversation("ada").history(timeout=30)
    assert [message.text for message in messages_of(history, is_operator=False)] == shown


async def test_a_completion_token_answers_its_call(office, records):
    [token] = in_topic(records, "tokens")
    await office.client.complete(token["value"], "Signed.")
    async with Worker(office.client, [office.deals, office.sign]):
        assert await output_of(await office.client.attach("deal")) == "Signed."


def test_a_call_that_the_model_wrote_wrongly_is_known_as_such(records):
    kept = in_topic(records, "agent.deals.private.return")[0]
    [refusal] = Excerpt.model_validate_json(kept["value"]).refusals.values()
    assert is_invalid_call(refusal)


async def test_a_call_in_pieces_is_joined(office, records):
    assert sum(record["key"].startswith("calf.piece.") for record in records) > 1
    async with Worker(office.client, [office.desk]):
        assert await output_of(await office.client.attach("long")) == "Long. " * 100


async def test_an_erased_run_stays_erased(office):
    assert (await fault_of(await office.client.attach("gone"))).error_type == FaultTypes.RUN_ERASED


async def test_chosen_ids_and_conversations_keep_their_partitions(office):
    broker, topic = connection_of(office.client).transport.broker, "agent.desk.private.input"
    broker.add_partitions(topic, 8)
    before, desk = len(await records_in(office.client, topic)), office.client.agent("desk")
    for name in "abcd":
        await desk.send("Hi.", correlation_id=name)
        await desk.conversation(name).send("Hi.")
    records = await records_in(office.client, topic)
    assert [record.partition for record in records] == [0] * (before + 8)


async def test_a_dead_letter_is_read_and_its_replay_is_run(office, records):
    [letter] = await read_dead_letters(connection_of(office.client).transport)
    assert (letter.cause.node, letter.cause.origin.topic) == ("labeller", "orders")
    assert letter.is_replayable

    async def labels():
        found = await records_in(office.client, "labels")
        return found if b"torn" in found[-1].value else None

    async with Worker(office.client, [office.labeller]):
        *earlier, replayed = await eventually(labels)
    assert office.labelled == ["torn"]
    assert json.loads(replayed.value) == {"label": "Label of torn"}
    assert dict(replayed.headers).keys() == dict(earlier[0].headers).keys()


async def test_a_trace_has_the_texts_that_were_kept_for_it(office, records):
    run = dict(in_topic(records, "labels")[0]["headers"])["calfkit-run"]
    [trace] = (await read_traces(connection_of(office.client), run)).traces
    assert (trace.prompt, trace.output) == ("kettle", "Label of kettle")
