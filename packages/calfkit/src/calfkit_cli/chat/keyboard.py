"""Where a chat's lines come from: a person at a terminal, or a pipe."""

import asyncio
import sys
import termios
import threading
from concurrent.futures import Future

from prompt_toolkit import PromptSession
from prompt_toolkit.input.typeahead import clear_typeahead

from calfkit_cli.chat.files import read_prompt
from calfkit_cli.output.problems import UsageProblem


class Keyboard:
    """Ctrl-C raises `KeyboardInterrupt`, and Ctrl-D `EOFError`."""

    def __init__(self) -> None:
        self._messages: PromptSession[str] = PromptSession()

    async def message(self) -> str:
        return await self._messages.prompt_async([("bold", "you> ")], handle_sigint=False)

    def forget_keys(self) -> None:
        """Drop whatever has been typed and not yet read."""
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(self._messages.input)

    async def answer(self, question: str) -> str:
        session: PromptSession[str] = PromptSession()
        return (await session.prompt_async([("bold", question)], handle_sigint=False)).strip()


class Pipe:
    def __init__(self) -> None:
        # Python cannot exit while another thread waits in a buffered read.
        self._stdin = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115

    async def message(self) -> str:
        line: Future[str] = Future()
        line.set_running_or_notify_cancel()
        threading.Thread(target=self._read_into, args=[line], daemon=True).start()
        if not (text := await asyncio.wrap_future(line)):
            raise EOFError
        return text

    def _read_into(self, line: Future[str]) -> None:
        try:
            line.set_result(read_prompt(self._stdin.readline))
        except UsageProblem as problem:
            line.set_exception(problem)
