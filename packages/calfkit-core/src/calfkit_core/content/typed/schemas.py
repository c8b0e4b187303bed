"""What a type declares, as its pydantic core schema has it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from inspect import isclass
from typing import Any, TypeAlias, cast

from pydantic_core import SchemaValidator, core_schema

from calfkit_core.content.parts import adapter_for
from calfkit_core.content.snapshot import ClassInfo, Slot, digest

Schema: TypeAlias = dict[str, Any]

_CLASSES = ("model", "dataclass")
_AROUND = ("function-before", "function-after", "function-wrap")
_NESTED = {
    *("schema", "items_schema", "keys_schema", "values_schema", "choices", "steps", "fields"),
    *("lax_schema", "strict_schema", "json_schema", "python_schema", "arguments_schema"),
}
_CONSTRAINTS = (
    *("type", "name", "expected", "pattern", "min_length", "max_length", "multiple_of", "required"),
    *("gt", "ge", "lt", "le", "max_digits", "decimal_places", "allow_inf_nan", "tz_constraint"),
    *("strip_whitespace", "to_lower", "to_upper", "variadic_item_index", "allowed_schemes"),
)


def with_children(schema: Schema, change: Callable[[Schema], Any]) -> Schema:
    """Copy a schema, with each schema that is directly inside it changed."""

    def each(value: Any) -> Any:
        match value:
            case {"type": str()}:
                return change(value)
            case dict():
                return {key: each(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(each, value))
        return value

    return {key: each(value) if key in _NESTED else value for key, value in schema.items()}


def validator_name(schema: Schema) -> str | None:
    """Name the function that this schema validates with, if it is the user's."""
    if not schema["type"].startswith("function-"):
        return None
    return _users_function(schema["function"]["function"])


def makes_its_class(schema: Schema) -> bool:
    """Whether this validator is how a class is read from JSON, and not a check on top of that."""
    is_innermost = not schema["schema"]["type"].startswith("function-")
    return is_innermost and ("serialization" in schema or isclass(schema["function"]["function"]))


def _users_function(function: Any) -> str | None:
    while isinstance(function, partial):
        function = function.func
    if (getattr(function, "__module__", None) or "").partition(".")[0] == "pydantic":
        return None
    name: str = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return name
    code = function.__code__  # Its bytecode would differ between versions of Python.
    constants = [c for c in code.co_consts if isinstance(c, str | int | float)]
    return f"lambda {digest(repr((code.co_names, constants)))}"


def _has_serializer(schema: Schema) -> bool:
    function = schema.get("serialization", {}).get("function")
    return function is not None and _users_function(function) is not None


def _may_hide(schema: Schema) -> bool:
    """Whether it is of a secret, an excluded field, or a value that the user's code writes."""
    function = schema.get("serialization", {}).get("function")
    is_secret = "secret" in getattr(function, "__qualname__", "").lower()
    is_excluded = schema.get("serialization_exclude") or schema.get("serialization_exclude_if")
    return bool(is_secret or is_excluded or _has_serializer(schema))


def _inwards(schema: Schema) -> list[Schema]:
    """List a schema's validators from the outermost, and then what they wrap."""
    return [schema, *(_inwards(schema["schema"]) if schema["type"] in _AROUND else ())]


class Blueprint:
    """A type, with the classes that it leads to."""

    def __init__(self, kind: Any) -> None:
        schema = cast(Schema, adapter_for(kind).core_schema)
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        self.schema: Schema = schema["schema"] if self._definitions else schema
        self.shapes: dict[type, Shape] = {}
        self.others: set[type] = set()
        """Its enums and named tuples."""
        self.may_hide = False
        """Whether a value's JSON may lack some of what the value was read from."""
        self._collect(self.schema)
        self.slot = self.slot_of(self.schema)

    def resolved(self, schema: Schema) -> Schema:
        while schema["type"] == "definition-ref":
            schema = self._definitions[schema["schema_ref"]]
        return schema

    def class_of(self, schema: Schema) -> type | None:
        """Return the model or dataclass whose own schema this is, with its model validators."""
        schema = self.resolved(schema)
        inner = _inwards(schema)[-1]
        is_own = inner is schema or "ref" in schema
        return inner["cls"] if inner["type"] in _CLASSES and is_own else None

    def choices(self, schema: Schema) -> list[Schema]:
        """List the members of a union. Any other schema is its own only choice."""
        match schema := self.resolved(schema):
            case {"type": "default" | "nullable"}:
                return self.choices(schema["schema"])
            case {"type": "union" | "tagged-union"}:
                members: list[Schema] = []
                with_children(schema, members.append)
                return [choice for member in members for choice in self.choices(member)]
        return [schema]

    def classes_among(self, schema: Schema) -> list[type]:
        return list(dict.fromkeys(filter(None, map(self.class_of, self.choices(schema)))))

    def validator(self, schema: Any, config: Any = None) -> SchemaValidator:
        definitions: list[Any] = [*self._definitions.values()]
        unnamed: Any = {key: value for key, value in schema.items() if key != "ref"}
        return SchemaValidator(core_schema.definitions_schema(unnamed, definitions), config)

    def slot_of(self, schema: Schema, key: str | None = None, config: Any = None) -> Slot:
        parts = list(self._within(schema, set()))
        settings = sorted(item for item in (config or {}).items() if item[0].startswith("str_"))
        return Slot(
            digest=digest(repr((self._outline(schema, ()), settings))),
            validators=frozenset(filter(None, map(validator_name, parts))),
            key=key,
            reshaped=any(map(_has_serializer, parts)),
        )

    def _within(self, schema: Schema, seen: set[int]) -> Iterator[Schema]:
        """Yield a schema and all that is in it, short of its classes."""
        if _has_serializer(schema) and self.class_of(schema):
            yield {"type": "any", "serialization": schema["serialization"]}
        schema = self.resolved(schema)
        if id(schema) not in seen and not self.class_of(schema):
            seen.add(id(schema))
            yield schema
            children: list[Schema] = []
            with_children(schema, children.append)
            for child in children:
                yield from self._within(child, seen)

    def _outline(self, schema: Schema, path: tuple[int, ...]) -> str:
        """Describe a schema in a way that is the same in any process."""
        schema = self.resolved(schema)
        if id(schema) in path:
            return "recursive"
        if kind := self.class_of(schema):
            return kind.__name__
        if schema["type"] == "default" and schema.get("default", ...) is not None:
            return self._outline(schema["schema"], path)
        inner = with_children(schema, lambda child: self._outline(child, (*path, id(schema))))
        if schema["type"] == "union":
            inner["choices"] = sorted(map(str, inner["choices"]))
        said = [(key, inner[key]) for key in (*_CONSTRAINTS, *sorted(_NESTED)) if key in inner]
        names = getattr(schema.get("cls"), "__name__", None), validator_name(schema)
        return digest(repr((said, names)))

    def _collect(self, whole: Schema) -> None:
        pending, seen = [whole], set[int]()
        while pending:
            self.may_hide |= _may_hide(pending[-1]) or _may_hide(self.resolved(pending[-1]))
            if id(schema := self.resolved(pending.pop())) in seen:
                continue
            seen.add(id(schema))
            if kind := self.class_of(schema):
                self.shapes.setdefault(kind, Shape(kind, schema, self))
            elif schema["type"] in ("enum", "named-tuple"):
                self.others.add(schema["cls"])
            elif schema["type"] == "call":  # A named tuple, before pydantic 2.14.
                self.others.add(schema["function"])
            elif schema["type"] == "literal":
                self.others.update(map(type, schema["expected"]))
            with_children(schema, pending.append)

    def shape_of(self, kind: type) -> "Shape":
        return self.shapes.get(kind) or blueprint_of(kind).shapes[kind]


blueprint_of = lru_cache(maxsize=256)(Blueprint)


@dataclass(frozen=True)
class Shape:
    """One model or dataclass. `schema` includes its model validators."""

    kind: type
    schema: Schema
    blueprint: Blueprint

    @cached_property
    def core(self) -> Schema:
        return _inwards(self.schema)[-1]

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(self.core.get("config", {}))

    @cached_property
    def fields(self) -> dict[str, Schema]:
        if self.core.get("root_model"):
            return {"root": {"schema": self.core["schema"]}}
        fields = _inwards(self.core["schema"])[-1]["fields"]
        if isinstance(fields, dict):
            return fields
        return {field["name"]: field for field in fields if not field.get("init_only")}

    @cached_property
    def info(self) -> ClassInfo:
        is_root = self.core.get("root_model")
        layers = _inwards(self.schema) + ([] if is_root else _inwards(self.core["schema"]))
        hooks = [hook for hook in ("post_init", "custom_init") if self.core.get(hook)]
        slot_of, bases = self.blueprint.slot_of, self.kind.__mro__
        return ClassInfo(
            lineage=[base.__name__ for base in bases if base is self.kind or _is_users(base)],
            qualname=self.kind.__qualname__,
            module=self.kind.__module__,
            fields={
                name: slot_of(
                    field["schema"],
                    None if is_root else field.get("serialization_alias", name),
                    self.config,
                )
                for name, field in self.fields.items()
            },
            validators=frozenset([*filter(None, map(validator_name, layers)), *hooks]),
            reshaped=any(map(_has_serializer, layers)),
        )

    @cached_property
    def after_validators(self) -> SchemaValidator:
        """Runs the model validators that take a finished object."""
        schema: Any = core_schema.any_schema()
        for layer in reversed(_inwards(self.schema)):
            if layer["type"] == "function-after":
                schema = {"type": layer["type"], "function": layer["function"], "schema": schema}
        return SchemaValidator(schema)

    @property
    def has_plain_post_init(self) -> bool:
        """Whether this dataclass has a `__post_init__` that needs no `InitVar`."""
        declared = _inwards(self.core["schema"])[-1]["fields"]
        return bool(self.core.get("post_init")) and len(declared) == len(self.fields)

    def keys_of(self, name: str) -> list[str]:
        """List the keys under which a field is taken from JSON."""
        match self.fields[name].get("validation_alias"):
            case str(alias):
                return [alias, name]
            case list(paths):
                return [*(p[0] for p in paths if isinstance(p, list) and len(p) == 1), name]
        return [name]


def _is_users(base: type) -> bool:
    return base.__module__.partition(".")[0] not in ("pydantic", "builtins", "typing", "abc")
