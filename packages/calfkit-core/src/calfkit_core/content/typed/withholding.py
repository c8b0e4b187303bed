"""Cuts a snapshot down to what its JSON shows, for anyone but the caller.

It goes by the JSON and not by the type, so a value that a serializer masks is withheld as surely as
a secret, an excluded field or a private attribute.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from calfkit_core.content import snapshot as stored
from calfkit_core.content.parts import ContentPart, snapshot_of, value_of, without_snapshots
from calfkit_core.content.snapshot import CONTENT, TAG, ClassInfo, Slot
from calfkit_core.content.typed.tags import SECRETS, leaves
from calfkit_core.values import json_value

_Node = dict[str, Any]
_GAP = {TAG: stored.WITHHELD}
"""No reader can rebuild this, so each validates the JSON that stands for it."""


def public_parts(parts: Sequence[ContentPart]) -> list[ContentPart]:
    if (snapshot := snapshot_of(parts)) is None:
        return without_snapshots(parts)
    if snapshot.value is None:
        return list(parts)
    cutter = _Cutter(snapshot.classes)
    try:
        value = cutter.shown(snapshot.value, value_of(parts))
    except (LookupError, TypeError, ValueError, ArithmeticError):  # Another program wrote it.
        return without_snapshots(parts)
    slot = _after_cut(snapshot.slot) if _has_gap(value) else snapshot.slot
    cut = snapshot.model_copy(update={"value": value, "slot": slot, "classes": cutter.classes})
    return [parts[0].model_copy(update={"snapshot": cut.model_dump_json(exclude_defaults=True)})]


class _Cutter:
    def __init__(self, classes: Sequence[ClassInfo]) -> None:
        self.classes = [info.model_copy(update={"fields": dict(info.fields)}) for info in classes]

    def shown(self, node: Any, data: Any) -> Any:
        if isinstance(node, list):
            if not isinstance(data, list) or len(data) != len(node):
                return _GAP
            return list(map(self.shown, node, data))
        if not isinstance(node, dict):
            return node if node == data else _GAP
        if TAG not in node:
            if not isinstance(data, dict) or list(data) != list(node):
                return _GAP
            return {key: self.shown(item, data[key]) for key, item in node.items()}
        if isinstance(node[TAG], int):
            return self._object(node, data)
        return self._tagged(node, data)

    def _tagged(self, node: _Node, data: Any) -> Any:
        tag, content = node[TAG], node.get(CONTENT, ())
        if tag == stored.ENUM:
            return node if self.shown(content[1], data) == content[1] else _GAP
        if tag in leaves():
            is_lost_number = tag == "float" and data is None  # As a model writes NaN.
            return node if is_lost_number or _json_of(leaves()[tag].read(content)) == data else _GAP
        if isinstance(keys := node.get(stored.KEYS), list):
            written = _json_of(dict.fromkeys(map(_key_of, keys)))
            if not (isinstance(data, dict) and isinstance(written, dict) and [*data] == [*written]):
                return _GAP
            data = list(data.values())
        elif tag == stored.WITHHELD or tag in SECRETS:
            return _GAP
        content = self.shown(content, data)
        return _GAP if content is _GAP else node | {CONTENT: content}

    def _object(self, node: _Node, data: Any) -> _Node:
        info = self.classes[node[TAG]]
        names = [name for name in info.fields if name in node]
        if info.reshaped:  # Its fields may all be there, in some envelope.
            whole = (d for d in _dicts_in(data) if self._shows_all(node, names, info, d))
            data = next(whole, data)
        cut = {key: node[key] for key in (TAG, stored.UNSET, stored.FOREIGN) if key in node}
        withheld = [*node.get(stored.WITHHELD, ()), *node.get(stored.PRIVATE, ())]
        for name in names:
            field = self._field(node[name], info.fields[name], data)
            if field is not _GAP:
                cut[name] = field
            if _has_gap(field):
                withheld.append(name)
                info.fields[name] = _after_cut(info.fields[name])
        extra = node.get(stored.EXTRA, {})
        extra = {k: v for k, v in extra.items() if self._field(v, Slot(key=k), data) == v}
        notes = {stored.EXTRA: extra, stored.WITHHELD: withheld}
        return cut | {key: note for key, note in notes.items() if note}

    def _shows_all(self, node: _Node, names: list[str], info: ClassInfo, data: Any) -> bool:
        return self._is_whole([self._field(node[name], info.fields[name], data) for name in names])

    def _is_whole(self, node: Any) -> bool:
        """Whether no field was cut, at any depth."""
        if not isinstance(node, dict):
            return not isinstance(node, list) or all(map(self._is_whole, node))
        fields = self.classes[node[TAG]].fields if isinstance(node.get(TAG), int) else {}
        lacks_one = node is _GAP or any(name in node.get(stored.WITHHELD, ()) for name in fields)
        return not lacks_one and self._is_whole([*node.values()])

    def _field(self, node: Any, slot: Slot, data: Any) -> Any:
        if slot.key is not None and not (isinstance(data, dict) and slot.key in data):
            return _GAP
        shown = self.shown(node, data if slot.key is None else data[slot.key])
        # A reader does not look into what a serializer wrote, so could fill no gap in it.
        return _GAP if slot.reshaped and not self._is_whole(shown) else shown


def _after_cut(slot: Slot) -> Slot:
    """No validator has seen what a serializer wrote, so a reader is to run them all."""
    return slot.model_copy(update={"validators": frozenset()}) if slot.reshaped else slot


def _has_gap(node: Any) -> bool:
    """An object that lacks something says so itself."""
    if isinstance(node, dict) and not isinstance(node.get(TAG), int):
        return node is _GAP or any(map(_has_gap, node.values()))
    return isinstance(node, list) and any(map(_has_gap, node))


def _dicts_in(data: Any) -> Iterator[_Node]:
    if isinstance(data, dict):
        yield data
        for item in data.values():
            yield from _dicts_in(item)


def _key_of(node: Any) -> Any:
    """A key that is neither plain nor one of these is equal to none in the JSON."""
    if not isinstance(node, dict):
        return node
    if node[TAG] == stored.ENUM:
        return _key_of(node[CONTENT][1])
    if node[TAG] == "tuple":
        return tuple(map(_key_of, node[CONTENT]))
    return leaves()[node[TAG]].read(node[CONTENT]) if node[TAG] in leaves() else object()


def _json_of(value: Any) -> Any:
    try:
        return json_value(value)
    except ValueError:
        return ...
