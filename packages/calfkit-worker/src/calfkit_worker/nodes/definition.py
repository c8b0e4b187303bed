"""What a user declares of every kind of node, and the checks on it."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from calfkit_core.exceptions import RegistryConfigError
from calfkit_core.formats.topics import NodeTopics, is_compacted, is_reserved_name, is_shared
from calfkit_core.limits import check_node_name, check_topic
from calfkit_worker.contract.node import Node, Seam, node_of
from calfkit_worker.lifecycle import HookT, Lifecycle
from calfkit_worker.user_code import accepts

Seams: TypeAlias = Seam | Sequence[Seam] | None

_SEAM_ARGUMENTS = {
    "before_node": ("ctx",),
    "after_node": ("ctx", "output"),
    "on_node_error": ("ctx", "fault"),
    "on_callee_error": ("ctx", "fault"),
    "on_tool_error": ("tool_call", "ctx", "report"),
}


class BaseNodeDef(Lifecycle):
    """Anything that a `Worker` can host."""

    __calfkit_node__: Node

    def __init__(
        self,
        node_id: str,
        subscribe_topics: str | Iterable[str] | None = None,
        publish_topic: str | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__()
        self.node_id: str = check_node_name(node_id)
        if is_reserved_name(node_id):
            raise ValueError(
                f"{node_id!r} could be taken for another node's journal or consumer group. A name "
                "cannot start with 'tool.', 'toolbox.', 'consumer.' or 'calf.schedule.', or end "
                "with '.forward'."
            )
        self.description: str | None = description
        given = [subscribe_topics] if isinstance(subscribe_topics, str) else subscribe_topics
        self.subscribe_topics: list[str] = list(dict.fromkeys(map(check_topic, given or ())))
        self.publish_topic: str | None = publish_topic

    @property
    def name(self) -> str:
        """The same as `node_id`."""
        return self.node_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.node_id!r}>"

    def before_node(self, seam: HookT) -> HookT:
        """Run `seam(ctx)` before the body. A value other than `None` is used in its place."""
        return self._add_seam("before_node", seam)

    def after_node(self, seam: HookT) -> HookT:
        """Run `seam(ctx, output)` on the output. A value other than `None` replaces it."""
        return self._add_seam("after_node", seam)

    def on_node_error(self, seam: HookT) -> HookT:
        """Run `seam(ctx, fault)` if this node raises. A value other than `None` is its output."""
        return self._add_seam("on_node_error", seam)

    def on_callee_error(self, seam: HookT) -> HookT:
        """Run `seam(ctx, fault)` if a call fails. A value other than `None` is its result."""
        return self._add_seam("on_callee_error", seam)

    def _define(self, node: Node, **seams: Seams) -> None:
        _check_topics(node)
        self.__calfkit_node__ = node
        for name, given in seams.items():
            for seam in [given] if callable(given) else given or ():
                self._add_seam(name, seam)

    def _add_seam(self, name: str, seam: HookT) -> HookT:
        node_of(self).seams[name].append(check_seam(name, seam))
        return seam


def _check_topics(node: Node) -> None:
    taken = [t for t in node.public_topics if is_compacted(t) or t == node.topics.returns]
    if (published := node.publish_topic) is not None:
        if check_topic(published) in (*node.public_topics, node.topics.input):
            raise ValueError(f"{node.name!r} would read its own output on {published!r}.")
        if is_shared(published) or NodeTopics.containing(published):
            taken.append(published)
    if taken:
        raise ValueError(f"The topic {taken[0]!r} is Calfkit's own. Choose another.")


def check_seam(name: str, seam: HookT) -> HookT:
    arguments = _SEAM_ARGUMENTS[name]
    if not accepts(seam, len(arguments)):
        raise RegistryConfigError(
            f"{name} takes a function of ({', '.join(arguments)}), and {seam!r:.80} is not one."
        )
    return seam
