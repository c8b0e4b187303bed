"""The life of one agent process, and what to say when it fails."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import cast

import acp
from acp import schema
from acp.core import ClientSideConnection
from pydantic import ValidationError

from calfkit_core.events import BackendEvent, ErrorEvent
from calfkit_core.exceptions import BackendTransportError
from calfkit_core.permissions import PermissionPolicy
from calfkit_core.redaction import names_a_secret, redact, secrets_among
from calfkit_core.values import json_text
from calfkit_core.version import __version__
from calfkit_providers.acp.conversation import Conversation
from calfkit_providers.acp.program import Program
from calfkit_providers.acp.turn import Turn

_START_SECONDS = 60
_AUTH_REQUIRED = acp.RequestError.auth_required().code


class Session:
    """Opens once and closes once. Turns run one at a time."""

    def __init__(
        self,
        command: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        policy: PermissionPolicy,
        mode: str | None,
    ) -> None:
        self._command, self._cwd, self._env = command, cwd, env
        self._mode = mode
        self._name = Path(command[0]).name
        self._conversation = Conversation(policy)
        self._busy = asyncio.Lock()
        self._ending = asyncio.Event()
        self._life: asyncio.Task[None] | None = None

    @property
    def closed(self) -> bool:
        return self._ending.is_set()

    async def open(self) -> None:
        async with self._busy:
            if self._life is not None:
                return
            try:
                await self._launch()
                async with asyncio.timeout(_START_SECONDS):
                    await self._greet()
            except (OSError, ValidationError, acp.RequestError) as error:
                raise await self._failure(error) from None
            except BaseException:
                await self.close()
                raise

    async def close(self) -> None:
        self._ending.set()
        if self._life is not None:
            await asyncio.shield(self._life)

    async def turn(self, text: str) -> AsyncGenerator[BackendEvent, None]:
        turn = Turn()
        ending: list[BackendEvent] = []
        async with self._busy:
            if self.closed:
                raise BackendTransportError(
                    f"{self._name} has ended, and its conversation with it. start() begins another."
                )
            try:
                async with aclosing(self._conversation.play(turn, text)) as events:
                    async for event in events:
                        yield event
            except acp.RequestError as error:
                turn.stop_reason = "error"
                ending.append(ErrorEvent(self._refusal(error), {"code": error.code}))
            except (OSError, ValidationError) as error:
                raise await self._failure(error) from None
            except BaseException:
                await self.close()
                raise
        # Outside the guard, because a reader may well stop at one of these.
        for event in [*ending, *turn.end()]:
            yield event

    async def _launch(self) -> None:
        self._program = await Program.start(self._command, self._cwd, self._env)
        self._agent: ClientSideConnection = acp.connect_to_agent(
            cast(acp.Client, self._conversation),
            self._program.stdin,
            self._program.stdout,
            use_unstable_protocol=True,
        )
        self._life = asyncio.create_task(self._live())

    async def _live(self) -> None:
        """The one place where the tree is ended, whether we ask for that or the program exits."""
        causes = [asyncio.create_task(c) for c in (self._ending.wait(), self._program.exited())]
        try:
            await asyncio.wait(causes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._ending.set()
            for cause in causes:
                cause.cancel()
            await self._program.end()
            await self._agent.close()

    async def _greet(self) -> None:
        us = schema.Implementation(name="calfkit", version=__version__)
        # An agent that cannot send notices puts its warnings in the text of its answer.
        notices = schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
        able = schema.ClientCapabilities(session=notices)
        greeting = await self._agent.initialize(acp.PROTOCOL_VERSION, able, us)
        if greeting.protocol_version != acp.PROTOCOL_VERSION:
            raise BackendTransportError(
                f"{self._name} speaks version {greeting.protocol_version} of ACP. Install a "
                f"release that speaks version {acp.PROTOCOL_VERSION}."
            )
        session_id = (await self._agent.new_session(str(self._cwd))).session_id
        self._conversation.session_id = session_id
        if self._mode is not None:
            await self._agent.set_session_mode(session_id, self._mode)

    async def _failure(self, error: Exception) -> BackendTransportError:
        """Close, and say what went wrong in the program's own words."""
        if self._life is None:
            await self.close()
            return BackendTransportError(f"{self._name} could not be started: {error}")
        if isinstance(error, ConnectionError):
            await self._program.exited(timeout=1)
        status = self._program.status
        await self.close()
        match error:
            case acp.RequestError():
                what = self._refusal(error)
            case TimeoutError():
                what = f"{self._name} did not answer in {_START_SECONDS} s. Does it speak ACP?"
            case ValidationError():
                what = f"{self._name} sent a {error.title} that does not follow ACP."
            case _ if status is None:
                what = f"{self._name} closed its output."
            case _:
                what = f"{self._name} ended with status {status}."
        if words := self._hide_secrets(self._program.last_words):
            what += f" Its last words: {words!r}"
        return BackendTransportError(what)

    def _refusal(self, error: acp.RequestError) -> str:
        said = self._hide_secrets(f"{error} {json_text(error.data or '')}".strip())
        advice = " Sign in with the agent's own command first."
        return f"{self._name} refused: {said!r:.1500}.{advice * (error.code == _AUTH_REQUIRED)}"

    def _hide_secrets(self, text: str) -> str:
        named = [value for name, value in self._env.items() if names_a_secret(name)]
        return redact(text, secrets_among(named))
