"""An agent's structured output: how a model is asked for it, and how it is read."""

import re
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, ValidationError, create_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition
from pydantic_core import from_json, to_json

from calfkit_core.content.parts import adapter_for, explain

FINAL_RESULT = "final_result"
_WRAPPER_KEY = "response"

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class StructuredOutput:
    """A model gives it as a call to `final_result`, or as JSON text where that suits it better."""

    def __init__(self, output_type: Any) -> None:
        try:
            self._adapter = adapter_for(output_type)
            schema = self._adapter.json_schema()
        except (PydanticUserError, TypeError, AttributeError) as error:
            raise TypeError(
                f"final_output_type={output_type!r:.80} has no JSON Schema. Use a type that "
                "pydantic can validate, such as a BaseModel, list[int] or A | B."
            ) from error
        self._wrapped = schema.get("type") != "object"  # A tool's arguments must be an object.
        if self._wrapped:
            field: dict[str, Any] = {_WRAPPER_KEY: (output_type, ...)}
            schema = create_model("Result", **field).model_json_schema()
        description = "Give your final answer. This ends the conversation."
        self.parameters: dict[str, Any] = {
            "output_mode": "auto",
            "output_object": OutputObjectDefinition(schema, FINAL_RESULT),
            "output_tools": [
                ToolDefinition(
                    name=FINAL_RESULT,
                    description=description,
                    parameters_json_schema=schema,
                    outer_typed_dict_key=_WRAPPER_KEY if self._wrapped else None,
                    kind="output",
                )
            ],
        }

    def from_arguments(self, args: Any) -> Any:
        """Return the output, or raise a `ValueError` that is fit for the model."""
        if self._wrapped and isinstance(args, dict):
            args = args.get(_WRAPPER_KEY, args)
        try:
            return self._adapter.validate_json(to_json(args))
        except ValidationError as error:
            raise ValueError(explain(error)) from None

    def from_text(self, text: str) -> Any:
        """Read text as JSON, or else as a string, which may be all that the type wants."""
        text = text.strip()
        fenced = _FENCED.fullmatch(text)
        try:
            return self.from_arguments(from_json(fenced[1] if fenced else text))
        except ValueError:
            with suppress(ValueError):
                return self.from_arguments(text)
            raise
