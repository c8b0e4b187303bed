"""Makes a model or a dataclass from values that are valid already."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

from pydantic import BaseModel, RootModel

from calfkit_core.content.typed.schemas import Shape


def assembled(
    kind: type,
    fields: dict[str, Any],
    unset: set[str],
    extra: dict[str, Any] | None,
    private: dict[str, Any],
) -> Any:
    """No validator runs, and no hook unless a private attribute needs it."""
    made: Any = object.__new__(kind)
    if not isinstance(made, BaseModel):
        others = {name: value for name, value in private.items() if not hasattr(kind, name)}
        overwrite(made, (others if hasattr(made, "__dict__") else {}) | fields)
        return made
    declared = type(made).__private_attributes__
    state: dict[str, Any] = {
        "__dict__": dict(fields),
        "__pydantic_fields_set__": (fields.keys() - unset) | (extra or {}).keys(),
    }
    if not isinstance(made, RootModel):  # Which has these two on its class.
        state |= {"__pydantic_extra__": extra, "__pydantic_private__": None}
    overwrite(made, state)
    private = {name: value for name, value in private.items() if name in declared}
    if declared.keys() - private.keys():  # Such as a lock, which no snapshot can hold.
        made.model_post_init(None)
        overwrite(made, fields)
    if declared:
        overwrite(made, {"__pydantic_private__": (made.__pydantic_private__ or {}) | private})
    return made


def check_again(made: Any, shape: Shape, shown: dict[str, Any]) -> None:
    """Let an object's own hooks derive what was withheld, or refuse it. They change no more."""
    with suppress(TypeError):  # Such as for a lock.
        overwrite(made, deepcopy(shown))
    if not isinstance(made, BaseModel) and shape.has_plain_post_init:
        made.__post_init__()
    shape.after_validators.validate_python(made)
    overwrite(made, shown)


def overwrite(made: Any, attributes: dict[str, Any]) -> None:
    """Set attributes, though the class be frozen or validate assignments."""
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
