import json
from dataclasses import fields, is_dataclass
from typing import get_args

import pytest
from pydantic import BaseModel, TypeAdapter

from calfkit_core.events import BackendEvent
from calfkit_core.formats import wire
from calfkit_core.ids import derive_id
from calfkit_worker.engine.entries import JournalRecord
from harness.samples.formats import FORMATS

READERS = {name: TypeAdapter(kind).validate_json for name, kind in FORMATS.items()}
READERS["message"] = wire.decode


def rewritten(name, value):
    return json.loads(READERS[name](json.dumps(value).encode()).encode())


def without_histories(value):
    if not isinstance(value, dict):
        return value
    items = value.items()
    return {name: without_histories(each) for name, each in items if name not in ("state", "added")}


def fields_in(value):
    """Yield the name of each object's class, with each of its fields that has a value."""
    if isinstance(value, BaseModel) or is_dataclass(value):
        names = [f.name for f in fields(value)] if is_dataclass(value) else dict(value)
        value, model = {name: getattr(value, name) for name in names}, type(value).__name__
        yield from ((model, name) for name in names if value[name] is not None)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from fields_in(item)


@pytest.mark.parametrize("name", READERS)
def test_a_value_fits_its_schema_and_is_written_as_it_was_read(name, values, schema):
    assert values(name)
    for value in values(name):
        schema(name).validate(value)
        assert rewritten(name, value) == value


@pytest.mark.parametrize("name", [name for name in READERS if name != "head"])  # It passes them on.
def test_unknown_fields_are_ignored(name, values, schema, extended):
    for value in values(name):
        schema(name).validate(extended(value))
        assert without_histories(rewritten(name, extended(value))) == without_histories(value)


def test_a_history_keeps_its_unknown_fields(values, extended):
    message = extended(next(value for value in values("message") if "state" in value))
    history = message["state"]["message_history"]
    assert "later" in history[0]["parts"][0]
    assert rewritten("message", message)["state"]["message_history"] == history


@pytest.mark.parametrize("name", READERS)
def test_a_newer_version_is_refused_as_such(name, values, schema):
    for value in values(name):
        assert not schema(name).is_valid(value | {"v": 3})
        with pytest.raises(ValueError, match="format version 3 needs a newer Calfkit"):
            rewritten(name, value | {"v": 3})


def test_a_newer_version_is_named_whatever_else_has_changed():
    with pytest.raises(ValueError, match="format version 3 needs a newer Calfkit"):
        wire.decode(b'{"v": 3, "kind": "offer"}')


def test_the_schema_and_the_reader_both_need_a_kind(values, schema):
    for value in values("message"):
        del value["kind"]
        assert not schema("message").is_valid(value)
        with pytest.raises(ValueError, match="kind"):
            rewritten("message", value)


def test_there_is_a_golden_message_of_every_kind(values):
    kinds = {
        model.model_fields["kind"].default for model in get_args(get_args(wire.WireMessage)[0])
    }
    assert {message["kind"] for message in values("message")} == kinds
    events = [message["event"] for message in values("message") if "event" in message]
    progress = {event["event"]["type"] for event in events if event["kind"] == "progress"}
    assert progress == {event.__name__ for event in get_args(BackendEvent)}


@pytest.mark.parametrize(
    ("name", "union"), [("message", wire.WireMessage), ("journal", JournalRecord)]
)
def test_every_field_has_a_golden_value(name, union, values):
    for model in get_args(get_args(union)[0]):
        kind = model.model_fields["kind"].default
        written = {field for value in values(name) if value["kind"] == kind for field in value}
        assert written == model.model_fields.keys()


def test_every_field_of_an_inner_object_has_a_golden_value(values, schema):
    declared = {
        (model, field)
        for name in READERS
        for model, definition in schema(name).schema.get("$defs", {}).items()
        for field in definition.get("properties", ())
    }
    read = [READERS[name](json.dumps(value).encode()) for name in READERS for value in values(name)]
    assert declared - set(fields_in(read)) == set()


def test_derived_ids_never_change():
    assert derive_id("run", "order-7") == "18ed72006489f50700e3f75e"
    assert derive_id("agent.desk.private.input", "größe", "", 3, 0) == "98e2b721bf0e3273c2188e30"
