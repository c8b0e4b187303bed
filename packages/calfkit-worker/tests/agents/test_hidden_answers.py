"""What a type hides is hidden in an output that is no model, and from other agents' models."""

import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, PlainSerializer, SecretStr
from pydantic_ai import PromptedOutput
from typing_extensions import TypedDict

from calfkit import Handoff
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
from harness.control import hand_off, records_in

HIDDEN = "hunter2"
Excluded = Annotated[str, Field(exclude=True)]
Masked = Annotated[str, PlainSerializer(lambda text: "***")]


@dataclass
class Card:
    name: str
    note: Excluded = ""


class Row(TypedDict):
    name: str
    note: Excluded


class Login(BaseModel):
    pin: SecretStr


WRITTEN, CARD = {"name": "ada", "note": HIDDEN}, Card("ada", HIDDEN)


async def whole_and_published(clerk, kind):
    async with MemoryMesh(clerk) as client:
        result = await client.agent("clerk", output_type=kind).execute("Go.")
        [record] = await eventually(lambda: records_in(client, "answers"))
    return result.output, record.value.decode()


@pytest.mark.parametrize(
    ("kind", "written", "whole"),
    [
        (Card, WRITTEN, CARD),
        (list[Card], [WRITTEN], [CARD]),
        (Row, WRITTEN, WRITTEN),
        (list[Masked], [HIDDEN], [HIDDEN]),
        (Masked, HIDDEN, HIDDEN),
    ],
)
async def test_output_that_is_no_model_hides_what_its_type_does(scripted, kind, written, whole):
    options = {"final_output_type": PromptedOutput(kind), "publish_topic": "answers"}
    clerk = scripted("clerk", [json.dumps(written)], **options)
    output, published = await whole_and_published(clerk, kind)
    assert output == whole
    assert HIDDEN not in published


@pytest.mark.parametrize(
    ("kind", "made"), [(Card, CARD), (list[Card], [CARD]), (Row, {"closed": True}), (Masked, "No.")]
)
async def test_seams_output_hides_only_what_its_classes_do(scripted, kind, made):
    options = {"final_output_type": kind, "publish_topic": "answers"}
    clerk = scripted("clerk", [], before_node=lambda ctx: made, **options)
    output, published = await whole_and_published(clerk, {Row: dict, Masked: str}.get(kind, kind))
    assert output == made
    assert HIDDEN not in published


async def test_agent_that_takes_the_run_over_is_shown_no_refused_secret(scripted):
    script = [tool_call("final_result", pin=[HIDDEN]), hand_off("desk")]
    clerk = scripted("clerk", script, final_output_type=Login, peers=[Handoff("desk")])
    desk = scripted("desk", ["Hello."])
    async with MemoryMesh(clerk, desk) as client:
        await client.agent("clerk").execute("Go.")
    assert HIDDEN not in repr(desk.asked)


async def test_agent_that_shares_a_history_is_shown_anothers_answer_as_json(scripted):
    clerk = scripted("clerk", [tool_call("final_result", pin=HIDDEN)], final_output_type=Login)
    desk = scripted("desk", ["Hello."])
    async with MemoryMesh(clerk, desk) as client:
        history = (await client.agent("clerk").execute("Go.")).message_history
        await client.agent("desk").execute("And you?", message_history=history)
    assert '{"pin":"**********"}' in repr(desk.asked)
    assert HIDDEN not in repr(desk.asked)
