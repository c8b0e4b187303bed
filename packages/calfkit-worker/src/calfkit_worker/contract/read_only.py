"""Values that refuse every change, since a change would reach no other step."""

from collections.abc import Callable
from typing import Any, NoReturn

READ_ONLY = (
    "ctx.deps and ctx.messages are read-only: no other step would see the change. Change a copy, "
    "such as copy.deepcopy() makes."
)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(READ_ONLY)


# Subclasses still compare and serialise as the built-in types do. Their copies are plain.
class _Dict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _List(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _Set(set[Any]):
    __ior__ = __iand__ = __isub__ = __ixor__ = add = clear = discard = pop = remove = _refuse
    update = difference_update = intersection_update = symmetric_difference_update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (set(self),)


def read_only(value: Any, other: Callable[[Any], Any] = lambda value: value) -> Any:
    """Copy nested containers into ones that cannot change. `other` is given what is in them."""
    if isinstance(value, dict):
        return _Dict({key: read_only(item, other) for key, item in value.items()})
    if isinstance(value, list):
        return _List(read_only(item, other) for item in value)
    if isinstance(value, set):
        return _Set(value)
    if type(value) is tuple:
        return tuple(read_only(item, other) for item in value)
    return other(value)
