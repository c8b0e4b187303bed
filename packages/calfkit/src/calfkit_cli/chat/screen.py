"""Shows one run of a chat as it happens."""

from calfkit_cli.output.steps import OUTCOME_STYLES, PREVIEW_CHARS, call_text, result_text
from calfkit_cli.output.terminal import say
from calfkit_cli.output.text import one_line
from calfkit_client.runs.answer_text import AnswerText
from calfkit_core.events import GateEvent
from calfkit_core.formats.run_events import (
    HandoffEvent,
    ProgressEvent,
    ToolCallEvent,
    ToolResultEvent,
)


class ChatScreen:
    def __init__(self) -> None:
        self._answer = AnswerText()
        self._speaker: str | None = None
        """Whose line of text is open."""
        self._held = ""

    def show(self, event: object) -> None:
        match event:
            case ToolCallEvent():
                self._step(event.depth, f"→ {call_text(event.name, event.args)}", "cyan")
            case ToolResultEvent():
                text = f"← {event.name}: {result_text(event)}"
                self._step(event.depth, text, OUTCOME_STYLES[event.outcome])
            case HandoffEvent():
                text = f"{event.emitter} hands off to {event.target}: {event.reason}"
                self._step(event.depth, one_line(text, 2 * PREVIEW_CHARS), "magenta")
            case ProgressEvent(event=GateEvent(phase="failed") as gate):
                text = f"gate {gate.gate} asks for another answer. {' '.join(gate.reasons)}"
                self._step(event.depth, one_line(text, PREVIEW_CHARS), "yellow")
            case ProgressEvent():
                self._write(event.emitter, self._answer.feed(event))

    def finish(self, agent: str, output: str) -> None:
        self._write(agent, self._answer.finish(output))
        self.end_line()

    def end_line(self, *, force: bool = False) -> None:
        if self._speaker is not None or force:
            say()
        self._speaker, self._held = None, ""

    def _step(self, depth: int, text: str, style: str) -> None:
        self.end_line()
        say(("  " * (depth + 1) + one_line(text), style))

    def _write(self, agent: str, text: str) -> None:
        if agent != self._speaker:
            if not (text := text.lstrip()):
                return
            self.end_line()
            say((f"{one_line(agent)}> ", "bold"), end="")
            self._speaker = agent
        # A chunk may end between the two halves of a Windows line end.
        text = self._held + text
        self._held = "\r" if text.endswith("\r") else ""
        say(text.removesuffix("\r"), end="")
