"""Reads `final_output_type` as pydantic-ai reads its `output_type`."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import count
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import Discriminator, PydanticUserError
from pydantic.fields import FieldInfo
from pydantic_ai import BinaryImage, DeferredToolRequests
from pydantic_ai.exceptions import UserError
from pydantic_ai.output import (
    NativeOutput,
    PendingModelResponse,
    PromptedOutput,
    TextOutput,
    ToolOutput,
)
from pydantic_ai.tools import ToolDefinition

from calfkit_core.limits import check_tool_name
from calfkit_worker.nodes.agent.output.forms import WRAPPER, Form, TextForm, form_of

FINAL_RESULT = "final_result"

_DESCRIPTION = "Give your final answer. This ends the conversation."
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_REFUSED = {
    DeferredToolRequests: "A run waits for its own approvals: use permission=Interactive().",
    PendingModelResponse: "A run waits for its model.",
    BinaryImage: "An agent answers in text or data. Let a tool make the image.",
}


@dataclass(frozen=True)
class AnswerTool:
    form: Form
    definition: ToolDefinition
    max_retries: int | None


@dataclass
class Declaration:
    mode: Literal["text", "tool", "native", "prompted", "auto"] = "text"
    forms: dict[str, Form] = field(default_factory=dict)
    """The structured forms, by the name that a model gives as their `kind`."""
    tools: dict[str, AnswerTool] = field(default_factory=dict)
    text: TextForm | None = None
    allows_none: bool = False
    marker: NativeOutput[Any] | PromptedOutput[Any] | None = None


def declared(output_type: Any) -> Declaration:
    try:
        return _declared(list(_members(output_type)))
    except (PydanticUserError, UserError, AttributeError, TypeError) as error:
        why = str(error).partition("\n")[0]
        if isinstance(error, PydanticUserError | AttributeError):
            why = "Use a type that has a JSON Schema, such as a BaseModel, list[int] or A | B."
        raise TypeError(f"final_output_type={output_type!r:.80} cannot be used. {why}") from error


def _declared(members: list[Any]) -> Declaration:
    found = Declaration(allows_none=any(map(_is_none, members)))
    others = [member for member in members if not _is_none(member)]
    if not others:
        raise TypeError("It needs a type other than None.")
    if any(isinstance(member, NativeOutput | PromptedOutput) for member in others):
        if len(others) > 1:
            raise TypeError("NativeOutput and PromptedOutput stand alone. Put the types inside.")
        [found.marker] = others
        found.mode = "native" if isinstance(others[0], NativeOutput) else "prompted"
        for form in map(form_of, _members(others[0].outputs)):
            found.forms[_unused(form.name, found.forms)] = form
        if not found.forms:
            raise TypeError("It needs a type.")
        return found
    texts = [member for member in others if member is str or isinstance(member, TextOutput)]
    if len(texts) > 1:
        raise TypeError("It may have one str or TextOutput.")
    if texts:
        found.text = TextForm(getattr(texts[0], "output_function", None))
    if structured := [member for member in others if not any(member is text for text in texts)]:
        is_chosen = texts or any(isinstance(member, ToolOutput) for member in structured)
        found.mode = "tool" if is_chosen else "auto"
        structured += [NoneType] * found.allows_none
        for member in structured:
            marked = member if isinstance(member, ToolOutput) else ToolOutput(member)
            _add_tool(found, marked, is_alone=len(structured) == 1)
    return found


def _add_tool(found: Declaration, marked: ToolOutput[Any], *, is_alone: bool) -> None:
    form = form_of(_allowed(marked.output))
    found.forms[_unused(form.name, found.forms)] = form
    suffix = "" if is_alone else f"_{_NOT_IN_A_NAME.sub('', form.name)[:48]}"
    name = check_tool_name(_unused(marked.name or FINAL_RESULT + suffix, found.tools))
    description = ". ".join(filter(None, [marked.description, form.description]))
    definition = ToolDefinition(
        name=name,
        description=description or (_DESCRIPTION if is_alone else f"{form.name}: {_DESCRIPTION}"),
        parameters_json_schema=form.schema,
        outer_typed_dict_key=WRAPPER if form.is_wrapped else None,
        strict=marked.strict,
        kind="output",
    )
    found.tools[name] = AnswerTool(form, definition, marked.max_retries)


def _members(output_type: Any) -> Iterator[Any]:
    """Take lists and unions apart, so that a model says which member it means."""
    origin, args = get_origin(output_type), get_args(output_type)
    if isinstance(output_type, list | tuple):
        args = tuple(output_type)
    elif type(output_type).__name__ == "TypeAliasType" and _is_union(output_type.__value__):
        args = (output_type.__value__,)
    elif origin is Annotated and _is_union(args[0]) and all(map(_only_describes, args[1:])):
        args = args[:1]
    elif origin not in (Union, UnionType):
        yield _allowed(output_type)
        return
    for member in args:
        yield from _members(member)


def _is_union(kind: Any) -> bool:
    origin = get_origin(kind)
    return _is_union(get_args(kind)[0]) if origin is Annotated else origin in (Union, UnionType)


def _only_describes(note: Any) -> bool:
    return isinstance(note, Discriminator) or (isinstance(note, FieldInfo) and not note.metadata)


def _is_none(member: Any) -> bool:
    return member is None or member is NoneType


def _allowed(member: Any) -> Any:
    for kind, advice in _REFUSED.items():
        if member is kind:
            raise TypeError(advice)
    return member


def _unused(name: str, taken: Container[str]) -> str:
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(each for each in names if each not in taken)
