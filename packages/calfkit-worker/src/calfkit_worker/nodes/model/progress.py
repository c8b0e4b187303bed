"""Streams one turn's progress to the caller."""

import asyncio
from collections.abc import Container
from typing import Self

from calfkit_core.events import BackendEvent, TextChunk, ToolCall, TurnEnd
from calfkit_core.formats.run_events import DISCARDED
from calfkit_core.values import whole_text
from calfkit_worker.contract.context import StepState

_TEXT_INTERVAL = 0.01


class ProgressSender:
    """Sends text at once after a pause, and gathers it up while it comes faster than that."""

    def __init__(self, step: StepState, *, held: bool, answer_tools: Container[str] = ()) -> None:
        self._step = step
        self._held = held
        self._withheld_tools = answer_tools if step.withholds_text else ()
        self._half = ""
        self._text: list[str] = []
        self._pause: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if self._step.repeated:
            self.discard()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._flush()
        if kind is not None:
            self.discard()

    def send(self, event: BackendEvent) -> None:
        if isinstance(event, ToolCall) and event.name in self._withheld_tools:
            return
        if isinstance(event, TurnEnd) and self._half:
            self._text.append(whole_text(self._half))
            self._half = ""
        if not isinstance(event, TextChunk):
            self._flush()
            self._step.progress(event, held=self._held)
            return
        # A chunk can end between the two halves of an emoji.
        text = self._half + event.text
        self._half = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
        if text := text.removesuffix(self._half):
            self._text.append(whole_text(text))
        if self._pause is None:
            self._tick()

    def discard(self) -> None:
        """Take back the text of this turn."""
        self.send(TurnEnd(stop_reason=DISCARDED))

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
            self._step.progress(TextChunk("".join(self._text)), held=self._held)
            self._text.clear()
