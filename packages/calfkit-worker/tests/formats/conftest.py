"""The golden files hold format versions 1 and 2. Add to them, but never change what is there."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

_HERE = Path(__file__).parent
_OPAQUE = {"args", "attrs", "body", "data", "deps", "detail", "details", "kwargs", "metadata"}
_OPAQUE |= {"memo", "open", "last", "parameters_schema", "trace"}
_OPAQUE |= {"read_as", "question", "snapshot", "prompt"}
_BY_ID = {"batch", "sent", "parked", "answers", "heard", "held", "refusals", "edited", "deferred"}


@pytest.fixture
def golden():
    def golden(name):
        return [json.loads(line) for line in (_HERE / "golden" / name).read_text().splitlines()]

    return golden


@pytest.fixture
def values(golden):
    files = "values.v1", "values.v2", "server.v1", "added-fields", "inner-fields"
    lines = [line for name in files for line in golden(f"{name}.jsonl")]
    return lambda name: [line["value"] for line in lines if line["schema"] == name]


@pytest.fixture
def schema():
    def schema(name):
        path = _HERE.parents[3] / f"docs/schemas/{name}.v1.json"
        return Draft202012Validator(json.loads(path.read_text()))

    return schema


@pytest.fixture
def extended():
    """Adds a field, as a later release might, to every object that is not free in form."""

    def extended(value, name=None):
        if isinstance(value, list) and name not in _OPAQUE:
            return [extended(item) for item in value]
        if not isinstance(value, dict) or name in _OPAQUE:
            return value
        fields = {key: extended(item, key) for key, item in value.items()}
        return fields if name in _BY_ID else fields | {"later": {"x": [1]}}

    return extended
