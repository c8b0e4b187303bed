"""An output is validated once, and reaches each reader as it was."""

from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    Field,
    Secret,
    SecretStr,
    create_model,
    field_validator,
)

from calfkit import DeserializationError, Handoff, Messaging, NodeDef, consumer
from calfkit.models import Call
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
from harness.control import consult, hand_off
from harness.samples.output_types import Money


class Approved(BaseModel):
    reason: str


class Refused(BaseModel):
    reason: str


class Discount(BaseModel):
    percent: int = Field(0, validation_alias="percentOff")


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Account(BaseModel):
    owner: str
    pin: SecretStr


Verdict = Approved | Refused
REFUSAL = tool_call("final_result_Refused", reason="Too late.")
ANSWERS = [
    (Verdict, REFUSAL, Refused(reason="Too late.")),
    (Discount, tool_call("final_result", percentOff=30), Discount(percentOff=30)),
    (Price, tool_call("final_result", cents=5), Price(cents=5)),
    (list[Price], tool_call("final_result", response=[{"cents": 5}]), [Price(cents=5)]),
    (list[str], tool_call("final_result", response='["tea", "milk"]'), ["tea", "milk"]),
]
each_answer = pytest.mark.parametrize(("shape", "answer", "value"), ANSWERS)


@each_answer
async def test_caller_gets_what_the_agent_validated(scripted, run, shape, answer, value):
    clerk = scripted("clerk", [answer], final_output_type=shape)
    assert (await run(clerk, output_type=shape)).output == value


@each_answer
async def test_caller_gets_it_after_a_handoff(scripted, run, shape, answer, value):
    front = scripted("front", [hand_off("clerk")], peers=[Handoff("clerk")])
    clerk = scripted("clerk", [answer], final_output_type=shape)
    assert (await run(front, clerk, output_type=shape)).output == value


@each_answer
async def test_consumer_gets_it(scripted, shape, answer, value):
    seen = []
    clerk = scripted("clerk", [answer], final_output_type=shape, publish_topic="answers")
    reader = consumer(subscribe_topics="answers", agent_output_type=shape, name="reader")
    async with MemoryMesh(clerk, reader(lambda ctx: seen.append(ctx.output))) as client:
        await client.agent("clerk").send("Go.")
        assert await eventually(lambda: seen) == [value]


@each_answer
@pytest.mark.parametrize("what", ["parts", "value"])
async def test_custom_node_passes_it_on(scripted, run, shape, answer, value, what):
    class Front(NodeDef):
        async def run(self, ctx):
            if ctx.callee_result:
                return getattr(ctx.callee_result, what)
            return Call("agent.clerk.private.input", ctx.state)

    clerk = scripted("clerk", [answer], final_output_type=shape)
    front = Front(node_id="front", subscribe_topics=[])
    assert (await run(front, clerk, output_type=shape)).output == value


@pytest.mark.parametrize("value", [Refused(reason="No."), Price(cents=5), Discount(percentOff=3)])
async def test_output_of_a_seam_or_a_custom_node_keeps_its_class(scripted, run, value):
    class Fixed(NodeDef):
        async def run(self, ctx):
            return value

    shape = Verdict | Price | Discount
    nodes = [
        Fixed(node_id="fixed", subscribe_topics=[]),
        scripted("early", [], final_output_type=shape, before_node=lambda ctx: value),
        scripted("late", ["Hm."], after_node=lambda ctx, output: value),
    ]
    assert [(await run(node, output_type=shape)).output for node in nodes] == [value] * 3


@pytest.mark.parametrize(
    ("shape", "answer", "told"),
    [
        (Verdict, REFUSAL, '{"Refused":{"reason":"Too late."}}'),
        (Refused | Price, REFUSAL, '{"reason":"Too late."}'),
        (Price, tool_call("final_result", cents=5), '{"cents":500}'),
    ],
)
async def test_consulting_model_is_told_the_class_where_fields_do_not_say(
    scripted, run, results, shape, answer, told
):
    front = scripted("front", [consult("clerk"), "Done."], peers=[Messaging("clerk")])
    await run(front, scripted("clerk", [answer], final_output_type=shape))
    assert results(front) == [told]


@pytest.mark.parametrize(
    "unclear",
    ['{"reason": "No."}', tool_call("final_result", response={"reason": "No."})],
)
async def test_answer_that_fits_two_classes_alike_is_not_guessed_at(scripted, run, unclear):
    clerk = scripted("clerk", [unclear, REFUSAL], final_output_type=Verdict)
    assert (await run(clerk, output_type=Verdict)).output == Refused(reason="Too late.")
    assert "does not say which" in clerk.asked[1].messages[-1].content


def test_union_inside_a_type_that_a_model_cannot_choose_from_is_warned_of(scripted, caplog):
    scripted("clerk", [], final_output_type=list[Verdict])
    assert "Approved and Refused have the same fields" in caplog.text


async def test_callers_own_classes_are_matched_by_name(scripted, run):
    approved, refused = (create_model(name, reason=str) for name in ("Approved", "Refused"))
    clerk = scripted("clerk", [REFUSAL], final_output_type=Verdict)
    assert type((await run(clerk, output_type=approved | refused)).output) is refused


async def test_one_member_of_a_union_is_never_read_as_another(scripted, run):
    with pytest.raises(DeserializationError, match="it is a Refused"):
        await run(scripted("clerk", [REFUSAL], final_output_type=Verdict), output_type=Approved)


async def test_callers_different_type_is_validated(scripted, run):
    @dataclass
    class Amount:
        cents: Decimal
        due: date = date(2030, 1, 2)

    def clerk():
        return scripted("clerk", [tool_call("final_result", cents=5)], final_output_type=Price)

    assert (await run(clerk(), output_type=Amount)).output == Amount(Decimal(500))
    capped = create_model("Price", cents=(int, Field(le=100)))
    with pytest.raises(DeserializationError, match="less than or equal to 100"):
        await run(clerk(), output_type=capped)


async def test_secret_is_typed_for_its_reader_and_masked_as_json(scripted, run):
    def clerk():
        answer = tool_call("final_result", owner="ada", pin="1234")
        return scripted("clerk", [answer], final_output_type=Account)

    assert (await run(clerk(), output_type=Account)).output.pin.get_secret_value() == "1234"
    assert (await run(clerk())).output == '{"owner":"ada","pin":"**********"}'


@pytest.mark.parametrize("in_place", [False, True])
async def test_what_a_node_redacts_is_not_read_from_the_snapshot(scripted, run, in_place):
    class Front(NodeDef):
        async def run(self, ctx):
            if ctx.callee_result is None:
                return Call("agent.clerk.private.input", ctx.state, isolate_state=True)
            if in_place:
                ctx.callee_result.value["reason"] = "[hidden]"
                return ctx.callee_result.value
            [part] = ctx.callee_result.parts
            return [part.model_copy(update={"data": {"reason": "[hidden]"}})]

    clerk = scripted("clerk", [REFUSAL], final_output_type=Verdict)
    result = await run(Front(node_id="front", subscribe_topics=[]), clerk, output_type=Refused)
    assert result.output == Refused(reason="[hidden]")
    assert "Too late" not in result.output_parts[0].model_dump_json()


Doubled = Annotated[Money, AfterValidator(lambda money: Money(money.cents * 2))]
InOslo = Annotated[datetime, AfterValidator(lambda at: at.astimezone(ZoneInfo("Europe/Oslo")))]


@pytest.mark.parametrize("is_field", [False, True])
@pytest.mark.parametrize(
    ("kind", "written"),
    [
        (Money, 5),
        (Doubled, 5),
        (list[Doubled], [5]),
        (tuple[Money, Annotated[int, AfterValidator(lambda n: n * 100)]], [5, 5]),
        (Base64Bytes, "/w=="),
        (Secret[int], 5),
        (InOslo, "2030-10-27T01:30:00Z"),
    ],
)
async def test_rarer_types_arrive_as_validated(scripted, run, kind, written, is_field):
    shape = create_model("Holder", response=kind) if is_field else kind
    clerk = scripted(
        "clerk", [tool_call("final_result", response=written)], final_output_type=shape
    )
    validated = []
    clerk.after_node(lambda ctx, output: validated.append(output))
    assert (await run(clerk, output_type=shape)).output == validated[0]


async def test_class_with_its_own_schema_is_made_again_in_a_seams_output(scripted, run):
    bill = create_model("Bill", total=Money, price=Price)(total=5, price={"cents": 5})
    clerk = scripted("clerk", [], before_node=lambda ctx: bill)
    assert (await run(clerk, output_type=type(bill))).output == bill
