"""The published JSON Schemas. Run this file as a program to write them."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from harness.samples.formats import FORMATS

FOLDER = Path(__file__).parents[4] / "docs/schemas"


class Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema):
        return False

    def tagged_union_schema(self, schema):
        # A model has a default for its tag, but a reader cannot do without it.
        choices = super().tagged_union_schema(schema)["oneOf"]
        return {"type": "object", "required": [schema["discriminator"]], "oneOf": choices}


def schema_of(name):
    body = TypeAdapter(FORMATS[name]).json_schema(schema_generator=Generator)
    definitions = {"$defs": body.pop("$defs")} if "$defs" in body else {}
    head = {"$schema": Generator.schema_dialect, "title": f"Calfkit {name}, version 1"}
    return head | body | head | definitions


@pytest.mark.parametrize("name", FORMATS)
def test_the_published_schema_is_current(name):
    published = json.loads((FOLDER / f"{name}.v1.json").read_text())
    Draft202012Validator.check_schema(published)
    assert published == schema_of(name), "See 'Writing the manual' in docs/contributing.md."


if __name__ == "__main__":
    for name in FORMATS:
        (FOLDER / f"{name}.v1.json").write_text(json.dumps(schema_of(name), indent=2) + "\n")
