"""`ck chat`: a conversation that its first agent keeps, with one run for each message."""

import asyncio
import signal
import sys
from contextlib import suppress

from aiokafka.errors import MessageSizeTooLargeError

from calfkit_cli.chat.asking import (
    approvals_of,
    note_approval,
    note_failure,
    require_online,
    until_settled,
)
from calfkit_cli.chat.keyboard import Keyboard, Pipe
from calfkit_cli.chat.screen import ChatScreen
from calfkit_cli.output.problems import Problem, UsageProblem, checking_input, explain
from calfkit_cli.output.steps import request_text
from calfkit_cli.output.terminal import note, say
from calfkit_cli.output.text import one_line
from calfkit_cli.settings.connection import INBOX, connect, log_briefly
from calfkit_cli.settings.destination import Destination
from calfkit_cli.settings.environment import login_name
from calfkit_client.client import Client, connection_of
from calfkit_client.control.approvals import PendingApproval
from calfkit_client.runs.gateway import Conversation, follow_handoffs
from calfkit_core.events import Allow, Deny
from calfkit_core.exceptions import (
    ApprovalNotPendingError,
    CalfkitError,
    ClientTimeoutError,
    NodeFaultError,
)
from calfkit_core.ids import new_id
from calfkit_core.limits import check_conversation_id

_FAREWELLS = ("/exit", "/quit")
_ERASE = "/erase"
_ERASE_PATIENCE = 15.0


def chat(name: str | None, conversation: str | None, destination: Destination) -> None:
    log_briefly()
    with checking_input():
        chat_id = new_id() if conversation is None else check_conversation_id(conversation)
    if not asyncio.run(_Chat(connect(destination, inbox=INBOX), chat_id, destination).run(name)):
        sys.exit(1)


def _unless_farewell(line: str) -> str:
    if line.strip().lower() in _FAREWELLS:
        raise EOFError
    return line.strip()


class _Chat:
    def __init__(self, client: Client, conversation: str, destination: Destination) -> None:
        self._client = client
        self._destination = destination
        self._input = Keyboard() if sys.stdin.isatty() and sys.stdout.isatty() else Pipe()
        self._agent = ""
        self._answerer = ""
        self._id = conversation
        self._last_run: str | None = None
        self._screen = ChatScreen()
        self._talking = asyncio.Lock()
        self._interrupted = asyncio.Event()
        self._is_leaving = False

    async def run(self, name: str | None) -> bool:
        """Return false if a script's message failed. A person is asked for another instead."""
        interactive = isinstance(self._input, Keyboard)
        async with self._client:
            with suppress(EOFError):
                self._agent = self._answerer = name.strip() if name else await self._choose()
                await require_online(self._client, self._agent)
                if interactive:
                    keys = "Ctrl-C cancels a run, and /exit or Ctrl-D leaves."
                    say((f"Chatting with {self._agent}. {keys}", "dim"))
                    loop = asyncio.get_running_loop()
                    loop.add_signal_handler(signal.SIGINT, self._interrupted.set)
                while not self._is_leaving:
                    message = await self._next_message()
                    doing = self._erase() if message.lower() == _ERASE else self._exchange(message)
                    if not await doing and not interactive:
                        return False
        if interactive and self._last_run:
            note(f"See the last run with: {self._destination.command('trace', self._last_run)}")
            again = self._destination.command("chat", self._agent, f"--conversation={self._id}")
            note(f"Come back to it with: {again}")
        return True

    def _conversation(self) -> Conversation[str]:
        follow_handoffs(conversation := self._client.agent(self._agent).conversation(self._id))
        return conversation

    async def _erase(self) -> bool:
        try:
            await self._conversation().erase(timeout=_ERASE_PATIENCE)
        except ClientTimeoutError:
            note("It will be erased once its agent is online, and its earlier turns have ended.")
            return False
        self._answerer, self._last_run = self._agent, None
        note("Erased.")
        return True

    async def _choose(self) -> str:
        agents = await self._client.mesh.get_agents()
        names = sorted(agents)
        if not names:
            start = self._destination.command("dev", "run", "-d", "app.py:nodes")
            raise Problem(f"No agent is online. Start one with: {start}")
        if len(names) == 1:
            return names[0]
        if not isinstance(self._input, Keyboard):
            raise UsageProblem(f"Name one of the agents that are online: {', '.join(names)}.")
        width = max(map(len, names))
        for number, name in enumerate(names, 1):
            about = one_line(agents[name].description or "", 70)
            say(f"{number:>3}  ", (one_line(name).ljust(width), "bold"), (f"  {about}", "dim"))
        choices = {str(n): name for n, name in enumerate(names, 1)} | {n.lower(): n for n in names}
        while True:
            try:
                typed = _unless_farewell(await self._input.answer("Which agent? "))
            except KeyboardInterrupt:
                raise EOFError from None
            if chosen := typed if typed in names else choices.get(typed.lower()):
                return chosen
            note(f"Type a name, or a number from 1 to {len(names)}.")

    async def _next_message(self) -> str:
        while True:
            try:
                if message := _unless_farewell(await self._input.message()):
                    return message
            except KeyboardInterrupt:
                note("Press Ctrl-D to leave.")

    async def _exchange(self, message: str) -> bool:
        """Return whether it was answered."""
        run_id = self._last_run = new_id()
        self._screen = ChatScreen()
        self._interrupted.clear()
        following = asyncio.create_task(self._follow(message, run_id))
        interrupt = asyncio.create_task(self._interrupted.wait())
        approving = asyncio.create_task(self._attend_to_approvals(run_id))
        try:
            try:
                await asyncio.wait([following, interrupt], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answered = following.done()
                for task in (tasks := (following, interrupt, approving)):
                    task.cancel()
                await asyncio.wait(tasks)
                self._screen.end_line(force=not answered)
                if not answered:
                    await self._client.cancel(run_id)
                    note("Cancelled.")
            if answered:
                following.result()
            return answered
        except NodeFaultError as error:
            note_failure(error.report, run_id, self._destination)
        except (CalfkitError, MessageSizeTooLargeError, UsageProblem) as error:
            note(f"ck: {explain(error)}")
        return False

    async def _follow(self, message: str, run_id: str) -> None:
        if hint := await connection_of(self._client).directory.offline_hint(self._agent):
            note(f"{hint} The message will wait for it.")
        with checking_input():  # A terminal in another encoding gives halves of characters.
            handle = await self._conversation().start(message, correlation_id=run_id, progress=True)
        async for event in handle.stream():
            async with self._talking:
                self._screen.show(event)
        result = await handle.result()
        self._screen.finish(result.emitter_node_id or self._agent, result.output)
        answerer = result.emitter_node_id if result.emitter_node_kind == "agent" else None
        if answerer and answerer != self._answerer:
            self._answerer = answerer
            if isinstance(self._input, Keyboard):
                note(f"Your next message goes to {answerer}.")

    async def _attend_to_approvals(self, run_id: str) -> None:
        async for approval in approvals_of(self._client, run_id):
            async with self._talking:
                self._screen.end_line()
                if isinstance(self._input, Keyboard):
                    await self._settle(self._input, approval)
                else:  # The next line of a pipe is a message, and must never pass for consent.
                    note_approval(approval, self._destination)

    async def _settle(self, keyboard: Keyboard, approval: PendingApproval) -> None:
        keyboard.forget_keys()  # A "yes" that was typed before the question does not answer it.
        say((f"  {one_line(approval.agent)} asks to run {request_text(approval)}", "yellow"))
        asking = asyncio.create_task(self._ask(keyboard))
        watching = asyncio.create_task(until_settled(self._client, approval))
        try:
            await asyncio.wait([asking, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
            watching.cancel()
            await asyncio.wait([asking, watching])
        try:
            if asking.cancelled():
                raise ApprovalNotPendingError
            if decision := asking.result():
                await self._client.approvals.resolve(approval.id, decision, by=login_name())
            else:
                self._interrupted.set()
        except ApprovalNotPendingError:
            note("  That was settled elsewhere, or it timed out.")
        except CalfkitError as error:
            note(f"ck: {explain(error)}")
            note_approval(approval, self._destination)

    async def _ask(self, keyboard: Keyboard) -> Allow | Deny | None:
        """Return `None` for Ctrl-C or a farewell, which cancel the run."""
        while True:
            try:
                answer = (await keyboard.answer("  Allow? [y/N] ")).lower()
            except EOFError:
                answer = "n"
            except KeyboardInterrupt:
                return None
            if answer in _FAREWELLS:
                self._is_leaving = True
                return None
            if answer in ("y", "yes"):
                return Allow()
            if answer in ("", "n", "no"):
                return Deny("The user did not allow it.")
