"""Streams one turn's progress to the caller."""

import asyncio
from typing import Self

from calfkit_core.events import BackendEvent, TextChunk, TurnEnd
from calfkit_core.run_events import DISCARDED
from calfkit_worker.nodes.context import Scope

_TEXT_INTERVAL = 0.01


class Narrator:
    """Sends text at once after a pause, and gathers it up while it comes faster than that."""

    def __init__(self, scope: Scope, *, held: bool) -> None:
        self._scope = scope
        self._held = held
        self._text: list[str] = []
        self._pause: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if self._scope.repeated:
            self.discard()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._flush()
        if kind is not None:
            self.discard()

    def tell(self, event: BackendEvent) -> None:
        if not isinstance(event, TextChunk):
            self._flush()
            self._scope.progress(event, held=self._held)
            return
        self._text.append(event.text)
        if self._pause is None:
            self._tick()

    def discard(self) -> None:
        """Take back the text of this turn."""
        self.tell(TurnEnd(stop_reason=DISCARDED))

    def _tick(self) -> None:
        had_text = bool(self._text)
        self._flush()
        if had_text:
            self._pause = asyncio.get_running_loop().call_later(_TEXT_INTERVAL, self._tick)

    def _flush(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        if self._text:
            self._scope.progress(TextChunk("".join(self._text)), held=self._held)
            self._text.clear()
