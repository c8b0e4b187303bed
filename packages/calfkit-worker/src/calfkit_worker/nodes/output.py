"""An agent's structured output: how a model is asked for it, and how it is read."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError, create_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from calfkit_core.parts import adapter_for, explain

FINAL_RESULT = "final_result"

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class StructuredOutput:
    """A model gives it as a call to `final_result`, or as JSON text where that suits it better."""

    def __init__(self, output_type: Any) -> None:
        self._bare = self._adapter = adapter_for(output_type)
        schema = self._adapter.json_schema()
        self._wrapped = schema.get("type") != "object"  # A tool's arguments must be an object.
        if self._wrapped:
            self._adapter = adapter_for(create_model("Result", response=(output_type, ...)))
            schema = self._adapter.json_schema()
        description = "Give your final answer. This ends the conversation."
        self.parameters: dict[str, Any] = {
            "output_mode": "auto",
            "output_object": OutputObjectDefinition(schema, FINAL_RESULT),
            "output_tools": [
                ToolDefinition(
                    name=FINAL_RESULT,
                    description=description,
                    parameters_json_schema=schema,
                    kind="output",
                )
            ],
        }

    def from_arguments(self, args: Mapping[str, Any]) -> Any:
        """Return the output, or raise a `ValueError` that is fit for the model."""
        return self._read(to_json(args))

    def from_text(self, text: str) -> Any:
        fenced = _FENCED.fullmatch(text.strip())
        return self._read(fenced[1] if fenced else text)

    def _read(self, data: str | bytes) -> Any:
        try:
            value = self._adapter.validate_json(data)
        except ValidationError as error:
            try:
                return self._bare.validate_json(data)
            except ValidationError:
                raise ValueError(explain(error)) from None
        return value.response if self._wrapped else value
