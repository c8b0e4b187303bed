"""`snapshots.v1.jsonl` holds each of `OUTPUTS`, as its caller gets it and as anyone else does."""

import json
from datetime import date

import pytest
from pydantic import SecretStr

from calfkit_core.content import snapshot
from calfkit_core.content.typed.reading import read_output
from calfkit_core.content.typed.tags import tags
from calfkit_core.content.typed.withholding import public_parts
from calfkit_core.content.typed.writing import typed_parts
from calfkit_core.formats import wire
from harness.samples.snapshots import OUTPUTS, Code, Loose


def written(name):
    declared, value = OUTPUTS[name]
    parts = typed_parts(value, declared, validated=True)
    return {
        reader: wire.ReplyMessage(correlation_id="run", parts=shown).encode().decode()
        for reader, shown in {"caller": parts, "others": public_parts(parts)}.items()
    }


@pytest.fixture
def replies(golden):
    return {line["name"]: line["replies"] for line in golden("snapshots.v1.jsonl")}


@pytest.fixture
def read(replies):
    def read(name, reader="caller"):
        return read_output(wire.decode(replies[name][reader].encode()).parts, OUTPUTS[name][0])

    return read


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_is_written_as_it_was(name, replies):
    assert written(name) == replies[name]


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_caller_gets_the_value_that_was_written(name, read):
    found, value = read(name), OUTPUTS[name][1]
    assert (found, repr(found)) == (value, repr(value))


def test_a_value_keeps_its_class_though_another_would_equal_it(read):
    assert repr(read("tags")._things) == repr(OUTPUTS["tags"][1]._things)
    assert type(read("foreign field").code) is type(read("foreign")) is Code


def test_others_get_all_that_the_json_shows(read):
    mask = str(SecretStr("1234"))
    assert read("extra", "others") == Loose(name="Ada", born=date(1815, 12, 10), pin=mask)
    assert read("withheld item", "others") == (date(2031, 3, 29), SecretStr(mask))
    assert read("tags", "others")._things == []
    for name in "foreign field", "foreign", "label":
        assert read(name, "others") == OUTPUTS[name][1]


def test_every_tag_and_field_has_a_golden_value(replies):
    parts = [json.loads(text)["parts"][0] for each in replies.values() for text in each.values()]
    text = "".join(part["snapshot"] for part in parts)
    kinds = [*tags().values(), snapshot.DICT, snapshot.ENUM, snapshot.NAMED_TUPLE]
    assert [tag for tag in [*kinds, snapshot.WITHHELD] if f'"$":"{tag}"' not in text] == []
    models = snapshot.Snapshot, snapshot.ClassInfo, snapshot.Slot
    keys = [name for model in models for name in model.model_fields]
    keys += [snapshot.EXTRA, snapshot.FOREIGN, snapshot.PRIVATE, snapshot.WITHHELD]
    assert [key for key in keys if f'"{key}":' not in text] == []
