"""How a model is asked for an agent's answer, and how what it wrote is read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import NoneType
from typing import Any, Union

from pydantic import ValidationError
from pydantic_ai import ModelRetry
from pydantic_ai.output import OutputObjectDefinition
from pydantic_core import from_json, to_json

from calfkit_core.content.parts import adapter_for, explain
from calfkit_core.content.typed.schemas import blueprint_of
from calfkit_core.limits import MAX_BAD_TURNS
from calfkit_core.logs import get_logger
from calfkit_core.values import json_value
from calfkit_worker.nodes.agent.output.declaration import FINAL_RESULT, declared
from calfkit_worker.nodes.agent.output.forms import WRAPPER, Candidate, Form, TextForm, TypeForm
from calfkit_worker.nodes.agent.output.schemas import one_of, twins_in

logger = get_logger("agent")

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_AS_IT_IS = TextForm()


class OutputSpec:
    """The `read_` methods raise a `ValueError` that is fit for the model."""

    def __init__(self, output_type: Any) -> None:
        self._declared = found = declared(output_type)
        self._kinds = [form.kind for form in found.forms.values() if isinstance(form, TypeForm)]
        has_text = found.text is not None and found.text.hook is None
        self.runs_functions = len(self._kinds) < len(found.forms) or bool(found.text) > has_text
        self._kinds += [str] * has_text + [NoneType] * found.allows_none
        self.type: Any = Union[tuple(self._kinds)] if self._kinds else Any  # noqa: UP007
        self.may_hide = blueprint_of(self.type).may_hide
        self.is_text = found.mode == "text"
        # Models shorten `final_result_Refund`, and the bare name does where the value is clear.
        is_suffixed = any(name.startswith(f"{FINAL_RESULT}_") for name in found.tools)
        self.tool_names = {*found.tools, *[FINAL_RESULT] * is_suffixed}
        retries = (tool.max_retries or 0 for tool in found.tools.values())
        self.max_bad_turns = max(MAX_BAD_TURNS, max(retries, default=0) + 1)
        self.parameters = self._parameters()
        for a, b in {twins for form in found.forms.values() for twins in twins_in(form.schema)}:
            logger.warning(
                "In %r, %s and %s have the same fields, so a model cannot say which it means. "
                "Give each a field such as kind: Literal[%r].",
                *(output_type, a, b, a.lower()),
            )

    def _parameters(self) -> dict[str, Any]:
        found, marker = self._declared, self._declared.marker
        parameters: dict[str, Any] = {
            "output_mode": found.mode,
            "output_tools": [tool.definition for tool in found.tools.values()],
            "allow_text_output": found.mode != "tool" or found.text is not None,
        }
        if found.mode in ("text", "tool"):
            return parameters
        first, *more = found.forms.values()
        descriptions = [getattr(marker, "description", None), None if more else first.description]
        parameters["output_object"] = OutputObjectDefinition(
            json_schema=one_of(found.forms) if more else first.schema,
            name=(marker and marker.name) or (None if more else first.name),
            description=". ".join(filter(None, descriptions)) or None,
            strict=getattr(marker, "strict", None),
        )
        return parameters | ({"prompted_output_template": marker.template} if marker else {})

    @property
    def advice(self) -> str:
        tools = " or ".join(self._declared.tools)
        return f"Answer again. Use the {tools} tool, if you have it." if tools else "Answer again."

    def max_retries(self, tool: str | None) -> int | None:
        found = self._declared.tools.get(tool or "")
        return found.max_retries if found else None

    def read_call(self, name: str, args: dict[str, Any]) -> Candidate:
        with _explained():
            tool = self._declared.tools.get(name)
            if tool and not (args.keys() == {WRAPPER} and _has_no_wrapper(tool.form)):
                return Candidate(tool.form, tool.form.validate(args), name)
            value = args[WRAPPER] if args.keys() == {WRAPPER} else args
            return Candidate(_AS_IT_IS, self._of_any_type(value), name)

    def read_text(self, text: str) -> Candidate:
        found = self._declared
        if not text.strip():
            if found.allows_none:
                return Candidate(_AS_IT_IS, None)
            raise ValueError("it was empty")
        if found.text:
            return Candidate(found.text, text)
        if found.mode == "tool":
            raise ValueError("it must be a call to a tool")
        excerpt = _fenced(text.strip())
        try:
            return replace(self._from_json(_parsed(excerpt or text.strip())), excerpt=excerpt)
        except ValueError:
            with suppress(ValueError):  # A bare word may be all that the type wants.
                return self._from_json(text.strip())
            raise

    def _from_json(self, value: Any) -> Candidate:
        forms = self._declared.forms
        with _explained():
            match value, [*forms.values()]:
                case _, [form]:
                    return Candidate(form, form.validate(value))
                case {"result": {"kind": str(kind), "data": data}}, _ if kind in forms:
                    return Candidate(forms[kind], forms[kind].validate(data))
                case {"response": inner}, _ if len(value) == 1:
                    with suppress(ValidationError):
                        return Candidate(_AS_IT_IS, self._of_any_type(inner))
            return Candidate(_AS_IT_IS, self._of_any_type(value))

    def _of_any_type(self, value: Any) -> Any:
        """Read an answer that does not name its form, if only one class fits it best."""
        choices = ", ".join(self._declared.tools or self._declared.forms)
        if not self._kinds:
            raise ValueError(f"it does not say which of these it is: {choices}")
        output = adapter_for(self.type).validate_json(data := to_json(value))
        blueprint = blueprint_of(self.type)
        classes = blueprint.classes_among(blueprint.schema)
        if len(classes) > 1 and type(output) in classes:
            # Among equally good fits, pydantic takes the first.
            backwards = {"type": "union", "choices": blueprint.choices(blueprint.schema)[::-1]}
            if type(blueprint.validator(backwards).validate_json(data)) is not type(output):
                raise ValueError(f"it does not say which of these it is: {choices}")
        return output


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    except ModelRetry as error:  # From one of the type's own validators.
        raise ValueError(error.message) from None


def _has_no_wrapper(form: Form) -> bool:
    """Whether the wrapper's key can only be a model's mistake."""
    fields = form.schema.get("properties")
    is_closed = fields and not form.schema.get("additionalProperties")
    return isinstance(form, TypeForm) and bool(is_closed) and WRAPPER not in (fields or ())


def _fenced(text: str) -> str | None:
    fenced = None if text.startswith(("{", "[", '"')) else _FENCED.search(text)
    return fenced[1].strip() if fenced else None


def _parsed(text: str) -> Any:
    return json_value(from_json(text, allow_inf_nan=False), "It")
