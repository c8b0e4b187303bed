"""Picks the caller's text out of a run's progress."""

from calfkit_core.events import TextChunk, TurnEnd
from calfkit_core.formats.run_events import DISCARDED, ProgressEvent


class AnswerText:
    """Works out what to add to the text shown so far, which cannot be taken back.

    A turn that is taken again after a crash often starts with the same words, and then carries
    on from them. Any other new text starts a paragraph.
    """

    def __init__(self) -> None:
        self._turn: tuple[str, int] | None = None
        self._anything_shown = False
        self._shown: list[str] = []
        self._retaken: str | None = None

    def feed(self, progress: ProgressEvent) -> str:
        if progress.depth or progress.held:
            return ""
        turn = progress.frame_id, progress.turn
        match progress.event:
            case TurnEnd(stop_reason=reason) if reason == DISCARDED and turn == self._turn:
                self._retaken = ""
            case TextChunk(text=text) if turn != self._turn:
                self._turn, self._retaken = turn, None
                return self._paragraph(text)
            case TextChunk(text=text) if self._retaken is None:
                self._shown.append(text)
                return text
            case TextChunk(text=text):
                self._retaken = retaken = (self._retaken or "") + text
                if not "".join(self._shown).startswith(retaken):
                    self._retaken = None
                    return self.finish(retaken)
        return ""

    def finish(self, whole: str) -> str:
        """Return whatever of `whole` is not shown yet."""
        shown = "".join(self._shown)
        if shown and whole.startswith(shown):
            self._shown = [whole]
            return whole[len(shown) :]
        return self._paragraph(whole) if whole else ""

    def _paragraph(self, text: str) -> str:
        separator = "\n\n" if self._anything_shown else ""
        self._anything_shown, self._shown = True, [text]
        return separator + text
