"""Finds the reader's class for one that a snapshot names. Nothing is imported by name."""

from collections.abc import Collection, Iterable

from calfkit_core.content.snapshot import ClassInfo
from calfkit_core.content.typed.schemas import Blueprint, Shape


def relatives(sent: ClassInfo, kinds: Iterable[type], blueprint: Blueprint) -> list[Shape]:
    """List those of `kinds` that have the name of the sent class or of a base of it, best first.

    A subclass of one of them counts too, if this process has loaded it.
    """
    found: dict[type, None] = {}
    pending = [kind for kind in kinds if kind.__name__ in sent.lineage]
    while pending:
        found[kind := pending.pop(0)] = None
        subclasses: list[type] = type.__subclasses__(kind)
        pending += [sub for sub in subclasses if sub.__name__ in sent.lineage]
    return sorted(map(blueprint.shape_of, found), key=lambda s: likeness(s, sent), reverse=True)


def is_another(shape: Shape, sent: ClassInfo, declared: Collection[str]) -> bool:
    """Whether the writer knows this class as one that the sent object is not."""
    return any(name in declared and name not in sent.lineage for name in shape.info.lineage)


def likeness(shape: Shape, sent: ClassInfo) -> tuple[int, ...]:
    own = shape.info
    is_named = own.lineage[0] == sent.lineage[0]
    return (
        is_named,
        is_named and own.qualname == sent.qualname,
        is_named and own.module == sent.module,
        len({*own.lineage} & {*sent.lineage}),
        len(own.fields.keys() & sent.fields.keys()),
        own.fields == sent.fields,
    )
