"""What an output's JSON hides reaches its caller, and nobody else."""

import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    PrivateAttr,
    Secret,
    SecretBytes,
    SecretStr,
    create_model,
    model_serializer,
    model_validator,
)
from pydantic_ai import PromptedOutput
from typing_extensions import TypedDict

from calfkit import DeserializationError, Handoff, Messaging, NodeDef, consumer
from calfkit.models import Call, History
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from calfkit_core.exceptions import ForbiddenTopicError
from harness import eventually
from harness.control import Hold, all_of, consult, hand_off, neighbour, produce, records_in

# The model writes it backwards, so only the output can give it away.
HIDDEN, WRITTEN = "hunter2", "2retnuh"
Text = Annotated[str, AfterValidator(lambda text: text[::-1])]
Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
Pin = Annotated[SecretStr, AfterValidator(lambda pin: SecretStr(pin.get_secret_value()[::-1]))]
Key = Annotated[SecretBytes, AfterValidator(lambda k: SecretBytes(k.get_secret_value()[::-1]))]
MASK = SecretStr("**********")


class Account(BaseModel):
    cents: Cents
    pin: Pin
    note: Text = Field("", exclude=True)
    _session: str = PrivateAttr("")
    _double: int = PrivateAttr(0)

    @model_validator(mode="after")
    def derive(self):
        self._session, self._double = self.note, 2 * self.cents
        return self


class Pair(TypedDict):
    pin: Pin
    cents: Cents


@dataclass
class Card:
    cents: Cents
    note: Annotated[Text, Field(exclude=True)] = ""

    def __post_init__(self):
        self.copy = [self.note, self.cents]


class Brief(BaseModel):
    cents: int
    note: Text = ""

    @model_serializer
    def briefly(self):
        return {"cents": self.cents}


class User(BaseModel):
    name: str


class Admin(User):
    password: str


ACCOUNT = {"cents": 5, "pin": WRITTEN, "note": WRITTEN}
ANSWER = tool_call("final_result", **ACCOUNT)
PUBLIC_ACCOUNT = Account(cents=5, pin="**********")
Promoted = Annotated[User, AfterValidator(lambda user: Admin(name=user.name, password=HIDDEN))]


async def leaks(client, forms=(b"hunter2", b"aHVudGVyMg")):
    """The topics that hold the hidden value, but for those that carry it to the caller."""
    topics = [*connection_of(client).broker.broker.specs]
    others = [t for t in topics if not t.startswith(("calf.journal.", "calf.inbox."))]
    found = {t: [r.value or b"" for r in await records_in(client, t)] for t in others}
    return [t for t, values in found.items() if any(f in v for v in values for f in forms)]


def reader_of(shape, seen):
    watch = consumer(subscribe_topics="answers", agent_output_type=shape, name="reader")
    return watch(lambda ctx: seen.append(ctx.output))


@pytest.mark.parametrize(
    ("kind", "written", "public"),
    [
        (Account, ACCOUNT, PUBLIC_ACCOUNT),
        (dict[str, list[Account]], {"a": [ACCOUNT]}, {"a": [PUBLIC_ACCOUNT]}),
        (tuple[Pin, Cents, Account], [WRITTEN, 5, ACCOUNT], (MASK, 500, PUBLIC_ACCOUNT)),
        (Pair, {"pin": WRITTEN, "cents": 5}, {"pin": MASK, "cents": 500}),
        (Key, WRITTEN, SecretBytes(b"**********")),
        (dict[Pin, int], {WRITTEN: 1}, {MASK: 1}),
        (Secret[Text], WRITTEN, Secret("**********")),
        (Annotated[Text, PlainSerializer(lambda text: "***")], WRITTEN, "***"),
        (Card, {"cents": 5, "note": WRITTEN}, Card(500)),
        (Brief, {"cents": 5, "note": WRITTEN}, Brief(cents=5)),
        (Promoted, {"name": "ada"}, User(name="ada")),
    ],
)
async def test_consumer_gets_what_the_json_shows_as_it_was_validated(
    scripted, kind, written, public
):
    shape, seen, validated = create_model("Holder", held=kind, total=Cents), [], []
    answer = tool_call("final_result", held=written, total=3)
    clerk = scripted("clerk", [answer], final_output_type=shape, publish_topic="answers")
    clerk.after_node(lambda ctx, output: validated.append(output))
    async with MemoryMesh(clerk, reader_of(shape, seen)) as client:
        result = await client.agent("clerk", output_type=shape).execute("Go.")
        [output] = await eventually(lambda: seen)
        assert await leaks(client) == await leaks(client, [WRITTEN.encode()]) == []
    assert result.output == validated[0]
    assert (output.held, output.total) == (public, 300)
    if kind is Card:
        assert output.held.copy == ["", 500]


def refusing_masks(secret):
    if "*" in secret.get_secret_value():
        raise ValueError("that is a mask")
    return secret


class Checked(BaseModel):
    pin: SecretStr

    @model_validator(mode="after")
    def check(self):
        refusing_masks(self.pin)
        return self


@pytest.mark.parametrize(
    ("shape", "why"),
    [
        (Checked, "that is a mask"),
        (create_model("A", pin=Annotated[SecretStr, AfterValidator(refusing_masks)]), "a mask"),
        (create_model("B", pin=(str, Field(exclude=True))), "pin: Field required"),
    ],
)
async def test_consumer_that_needs_a_hidden_value_fails_aloud(scripted, shape, why):
    seen, answer = [], tool_call("final_result", pin="1234")
    clerk = scripted("clerk", [answer], final_output_type=shape, publish_topic="answers")
    async with MemoryMesh(clerk, reader_of(shape, seen)) as client:
        await client.agent("clerk", output_type=shape).execute("Go.")
        [letter] = await eventually(lambda: records_in(client, "calf.deadletters"))
    assert why in dict(letter.headers)["calf.dead"].decode()
    assert seen == []


@pytest.mark.parametrize(
    "plain", [None, lambda ctx: ctx.output, lambda ctx: {"parts": ctx.output_parts}]
)
async def test_triggered_run_publishes_nothing_hidden(scripted, plain):
    options = {"subscribe_topics": "asks", "publish_topic": "answers", "publish_as": plain}
    clerk = scripted(
        "clerk", [ANSWER], final_output_type=Account, prompt_from=lambda _: "Go.", **options
    )
    seen = []
    async with MemoryMesh(clerk, reader_of(dict if plain else Account, seen)) as client:
        await produce(client, "asks", b"Go.")
        await eventually(lambda: records_in(client, "answers"))
        assert await leaks(client) == await leaks(client, [WRITTEN.encode()]) == []
        assert plain or await eventually(lambda: seen) == [PUBLIC_ACCOUNT]


@pytest.mark.parametrize("how", ["handoff", "consult", "custom"])
async def test_answer_that_is_passed_on_is_whole_only_for_the_caller(scripted, how):
    class Front(NodeDef):
        async def run(self, ctx):
            result = ctx.callee_result
            return result.value if result else Call("agent.clerk.private.input", ctx.state)

    public = {"publish_topic": "answers"}
    front = {
        "handoff": scripted("front", [hand_off("clerk")], peers=[Handoff("clerk")], **public),
        "consult": scripted("front", [consult("clerk"), "Hm."], peers=[Messaging("clerk")]),
        "custom": Front(node_id="front", subscribe_topics=[], **public),
    }[how]
    clerk = scripted("clerk", [ANSWER], final_output_type=Account, **public)
    async with MemoryMesh(front, clerk) as client:
        shape = str if how == "consult" else Account
        result = await client.agent("front", output_type=shape).execute("Go.", progress=True)
        await eventually(lambda: records_in(client, "answers"))
        assert set(await leaks(client)) <= {"agent.front.private.return"}
        inbox = await records_in(client, connection_of(client).inbox.topic)
    if how == "consult":
        assert HIDDEN not in repr(front.asked)
        assert not any(HIDDEN.encode() in record.value for record in inbox)
    else:
        assert (result.output.pin.get_secret_value(), result.output.note) == (HIDDEN, HIDDEN)


async def test_parts_within_another_output_hide_as_much_as_their_json(scripted):
    class Gather(NodeDef):
        async def run(self, ctx):
            result = ctx.callee_result
            return {"got": result.parts} if result else Call("agent.clerk.private.input", ctx.state)

    gather = Gather(node_id="gather", subscribe_topics=[], publish_topic="answers")
    async with MemoryMesh(gather, scripted("clerk", [ANSWER], final_output_type=Account)) as client:
        await client.agent("gather").execute("Go.")
        await eventually(lambda: records_in(client, "answers"))
        assert await leaks(client) == ["agent.gather.private.return"]


async def test_reply_that_cannot_be_delivered_is_a_dead_letter_with_nothing_hidden(
    scripted, monkeypatch
):
    hold = Hold()
    clerk = scripted("clerk", [hold.then(ANSWER)], final_output_type=Account)
    async with MemoryMesh(clerk) as client:
        async with neighbour(client, inbox_topic="mine") as caller:
            await caller.agent("clerk").send("Go.")
        await hold.reached()
        log = connection_of(client).broker.broker.log

        def unless_mine(partition):
            if partition.topic == "mine":
                raise ForbiddenTopicError(["mine"])
            return log(partition)

        monkeypatch.setattr(connection_of(client).broker.broker, "log", unless_mine)
        hold.release()
        [letter] = await eventually(lambda: records_in(client, "calf.deadletters"))
        monkeypatch.undo()
        assert b'"cents":500' in letter.value
        assert await leaks(client) == await leaks(client, [WRITTEN.encode()]) == []


def returning(value, **options):
    class Maker(NodeDef):
        async def run(self, ctx):
            return value

    return Maker(node_id="clerk", subscribe_topics=[], **options)


@pytest.mark.parametrize("padding", [0, 2**20])
async def test_seams_object_of_the_output_type_is_whole_only_for_the_caller(scripted, padding):
    shape = create_model("Holder", held=Account, text=str)
    made, seen = shape(held=ACCOUNT, text="x" * padding), []
    options = {"final_output_type": shape, "publish_topic": "answers"}
    clerk = scripted("clerk", [], before_node=lambda ctx: made, **options)
    async with MemoryMesh(clerk, reader_of(shape, seen)) as client:
        result = await client.agent("clerk", output_type=shape).execute("Go.")
        [output] = await eventually(lambda: seen)
        assert await leaks(client) == []
    assert (result.output.held, output.held) == (made.held, PUBLIC_ACCOUNT)


async def test_what_an_object_of_no_declared_type_hides_stays_in_its_worker(run):
    account = Account.model_validate(ACCOUNT)
    result = await run(returning(account), output_type=dict)
    assert result.output == account.model_dump(mode="json")
    assert HIDDEN not in result.output_parts[0].model_dump_json()


class Token(SecretStr):
    pass


Tokens = create_model("Tokens", pin=Token)
Login = create_model("Login", pin=SecretStr)


@pytest.mark.parametrize(
    ("made", "shape"),
    [
        (SecretStr(HIDDEN), SecretStr),
        ({"a": [SecretBytes(b"1")]}, dict[str, list[SecretBytes]]),
        (Tokens(pin=HIDDEN), Tokens),
        (Login(pin=HIDDEN), Login),
    ],
)
async def test_caller_is_never_given_a_mask_as_a_secret(run, made, shape):
    with pytest.raises(DeserializationError, match="only the mask of a secret"):
        await run(returning(made), output_type=shape)


async def test_secret_may_look_like_a_mask(run, scripted):
    clerk = scripted("clerk", [], before_node=lambda ctx: Login(pin=MASK), final_output_type=Login)
    assert (await run(clerk, output_type=Login)).output.pin == MASK


@pytest.mark.parametrize("as_text", [False, True])
async def test_answer_as_it_was_written_is_only_in_the_callers_history(scripted, as_text):
    def answer(**fields):
        return json.dumps(fields) if as_text else tool_call("final_result", **fields)

    script = [answer(pin=[HIDDEN]), answer(pin=HIDDEN), answer(pin=HIDDEN)]
    shape = PromptedOutput(Login) if as_text else Login
    clerk = scripted("clerk", script, final_output_type=shape, publish_topic="answers")
    after = scripted("after", ["One.", "Two."], subscribe_topics="answers", publish_topic="ends")
    async with MemoryMesh(clerk, after) as client:
        handle = await client.agent("clerk").start("Go.", progress=True)
        events = await all_of(handle.stream())
        history = History.from_json((await handle.result()).message_history.to_json())
        await eventually(lambda: records_in(client, "ends"))
        await client.agent("clerk").execute("Again.", message_history=history)
        await eventually(lambda: len(after.asked) == 2)
        assert await leaks(client) == ["agent.clerk.private.input"]
    assert not any(HIDDEN in event.model_dump_json() for event in events)
    assert repr(clerk.asked[-1]).count(HIDDEN) == 2
    assert repr(after.asked[-1]).count('{"pin":"**********"}') == 2


@pytest.mark.parametrize("notes", ["odd", {"calf.private": 1}, {"calf.private": {"args": [1]}}])
async def test_history_with_odd_notes_is_published_as_it_is(notes):
    said = {"kind": "response", "parts": [{"part_kind": "text", "content": "Hi."}]}
    async with MemoryMesh(returning("Done.", publish_topic="answers")) as client:
        await client.agent("clerk").execute("Go.", message_history=[said | {"metadata": notes}])
        [record] = await eventually(lambda: records_in(client, "answers"))
    assert b"Hi." in record.value
