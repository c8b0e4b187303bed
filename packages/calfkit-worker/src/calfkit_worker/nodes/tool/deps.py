"""A run's deps as the type that `RunContext[...]` names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import to_json

from calfkit_core.content.parts import explain
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_worker.contract.read_only import READ_ONLY, read_only


class _RequiredFieldsOnly(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return {}


class DepsType:
    """Raises `TypeError` for a type that no run's deps could ever be."""

    def __init__(self, declared: Any, owner: str) -> None:
        self._owner = owner
        self._name = getattr(declared, "__name__", str(declared))
        self._adapter = None if declared in (None, NoneType) else self._adapter_for(declared)

    @contextmanager
    def read(self, deps: Mapping[str, Any]) -> Iterator[Any]:
        """Containers refuse a change at once. An object's class is the user's, so it cannot."""
        objects: list[tuple[object, dict[str, Any]]] = []

        def watched(value: Any) -> Any:
            if not (attributes := _attributes(value)):
                return value
            own = copy(value)  # A default may be shared with the rest of the program.
            for name, item in attributes.items():
                object.__setattr__(own, name, read_only(item, watched))
            objects.append((own, _attributes(own)))
            return own

        yield read_only(self._validated(deps), watched)
        for own, before in objects:
            if any(item is not before.get(name) for name, item in _attributes(own).items()):
                raise TypeError(READ_ONLY)

    def _validated(self, deps: Mapping[str, Any]) -> Any:
        if self._adapter is None:
            return None
        try:
            return self._adapter.validate_json(to_json([dict(deps)]))[0]
        except ValidationError as error:
            problems = explain(error).replace("; 0.", "; ").removeprefix("0.")
            message = f"{self._owner!r} needs deps that are a valid {self._name}: {problems}"
            raise fault(FaultTypes.DELIVERY_REJECTED, message) from None

    def _adapter_for(self, declared: Any) -> TypeAdapter[Any]:
        # In a list, a plain dataclass takes this config, so a default can be any object.
        config = ConfigDict(arbitrary_types_allowed=True)
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(list[declared], config=config)
            kind = adapter.json_schema(schema_generator=_RequiredFieldsOnly)["items"].get("type")
        except PydanticUserError as error:
            raise TypeError(
                f"The deps of {self._owner!r} travel as JSON, which cannot hold {self._name} or "
                "one of its fields. Use a dataclass or a model, and give a field such as a "
                "connection a default, or keep it in ctx.resources."
            ) from error
        if kind not in (None, "object"):
            raise TypeError(
                f"A run's deps are a JSON object, so {self._owner!r} cannot have them as a "
                f"{self._name}. Make that a field of a dataclass or a model."
            )
        return adapter


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields}
    if is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}
    return {}
