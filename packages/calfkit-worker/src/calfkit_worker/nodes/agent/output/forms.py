"""One form that an answer may take: a type, or the arguments of an output function."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ValidationError, create_model
from pydantic_ai import Tool
from pydantic_core import to_json
from typing_extensions import is_typeddict

from calfkit_core.content.parts import adapter_for
from calfkit_worker.contract.context import SeamContext
from calfkit_worker.nodes.agent.hooks import Hook
from calfkit_worker.nodes.tool.run_contexts import RunContexts

WRAPPER = "response"
"""A tool's arguments are an object, so any other value is asked for under this key."""


class Form(ABC):
    name: str
    description: str | None
    schema: dict[str, Any]
    is_wrapped = False

    @abstractmethod
    def validate(self, written: Any) -> Any:
        """Read what the model wrote, or raise a `ValidationError`."""

    async def finish(self, ctx: SeamContext, value: Any, **known: Any) -> Any:
        """Make the output of a valid value. `known` goes into a function's `RunContext`."""
        return value


@dataclass(frozen=True)
class Candidate:
    """An answer that is valid, and that no function, validator or gate has seen yet."""

    form: Form
    value: Any
    tool: str | None = None
    excerpt: str | None = None
    """The JSON that it was read from, if that was only part of a text."""


class TypeForm(Form):
    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self._adapter = adapter_for(kind)
        schema = _with_its_root(self._adapter.json_schema())
        bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
        self._is_object = schema.get("type") == "object"
        self.is_wrapped = not (self._is_object and _has_fields(bare))
        self.name = "None" if bare is NoneType else getattr(bare, "__name__", "result")
        self.description = None
        if self.is_wrapped:
            field: dict[str, Any] = {WRAPPER: (kind, ...)}
            self.schema = create_model(self.name, **field).model_json_schema()
        else:
            self.name = schema.get("title", self.name)
            self.description = schema.pop("description", None)
            self.schema = schema

    def validate(self, written: Any) -> Any:
        if not (self.is_wrapped and isinstance(written, dict) and WRAPPER in written):
            return self._adapter.validate_json(to_json(written))
        try:
            return self._adapter.validate_json(to_json(value := written[WRAPPER]))
        except ValidationError:
            with suppress(ValidationError):
                if isinstance(value, str):  # Some models write a nested value as JSON text.
                    return self._adapter.validate_json(value)
                if self._is_object:
                    return self._adapter.validate_json(to_json(written))
            raise


class FunctionForm(Form):
    """The model calls the function, and what that returns is the output."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = Tool(function).function_schema
        self._contexts = RunContexts(function) if self._function.takes_ctx else None
        self.schema = dict(self._function.json_schema)
        self.name = self.schema.get("title", function.__name__)
        self.description = self._function.description or self.schema.pop("description", None)

    def validate(self, written: Any) -> Any:
        return self._function.validator.validate_json(to_json(written))

    async def finish(self, ctx: SeamContext, value: Any, **known: Any) -> Any:
        if self._contexts is None:
            return await self._function.call(value, None)  # type: ignore[arg-type]
        with self._contexts.open(ctx, **known) as run_ctx:
            return await self._function.call(value, run_ctx)


class TextForm(Form):
    """Text as it stands, or as the function of a `TextOutput` reads it."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.hook = function and Hook(function, "A TextOutput", "text")

    def validate(self, written: Any) -> Any:
        return written

    async def finish(self, ctx: SeamContext, value: Any, **known: Any) -> Any:
        return await self.hook(ctx, value, **known) if self.hook else value


def form_of(member: Any) -> TypeForm | FunctionForm:
    if inspect.isfunction(member) or inspect.ismethod(member):
        return FunctionForm(member)
    return TypeForm(NoneType if member is None else member)


def _has_fields(kind: Any) -> bool:
    if get_origin(kind) or not isinstance(kind, type):
        return False
    # pydantic-ai's `StructuredDict` is a subclass of `dict` with a schema of its own.
    has_schema = issubclass(kind, dict) and hasattr(kind, "__get_pydantic_json_schema__")
    return issubclass(kind, BaseModel) or is_dataclass(kind) or is_typeddict(kind) or has_schema


def _with_its_root(schema: dict[str, Any]) -> dict[str, Any]:
    """A recursive type's schema is only a reference, which no provider takes for a tool."""
    if "$ref" not in schema:
        return schema
    rest = {key: value for key, value in schema.items() if key != "$ref"}
    return {**schema["$defs"][schema["$ref"].rpartition("/")[2]], **rest}
