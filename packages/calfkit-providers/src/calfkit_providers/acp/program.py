"""A child process that is ended together with everything under it."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import Self

import psutil

from calfkit_core.polling import poll

_GRACE_SECONDS = 2
_POLL_SECONDS = 0.05
_STDERR_BYTES_KEPT = 1500


class Program:
    """The SDK's own launcher leaves stderr to fill up, and signals only the direct child."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.stdin, self.stdout = process.stdin, process.stdout
        self._process = process
        self._last_words = b""
        self._draining = asyncio.create_task(self._drain(process.stderr))

    @classmethod
    async def start(cls, command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> Self:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=cwd, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
        return cls(process)

    @property
    def status(self) -> int | None:
        return self._process.returncode

    @property
    def last_words(self) -> str:
        return self._last_words.decode(errors="replace").strip()

    async def exited(self, timeout: float | None = None) -> None:
        # `wait()` also waits for the pipes, which a child of the program may hold open for ever.
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await poll(lambda: self.status is not None, every=_POLL_SECONDS)

    async def end(self) -> None:
        """Ask the whole tree to stop, then kill what is left."""
        # Listed first, because a process cannot be traced to us once its parent has gone.
        groups = self._groups()
        try:
            self.stdin.close()
            _signal(groups, signal.SIGTERM)
            await self.exited(_GRACE_SECONDS)
        finally:
            _signal(groups | self._groups(), signal.SIGKILL)
        await self.exited(_GRACE_SECONDS)
        await asyncio.wait([self._draining], timeout=_GRACE_SECONDS)
        self._draining.cancel()

    def _groups(self) -> set[int]:
        """Agents give each command a process group of its own, so ours is not enough."""
        groups = {self._process.pid}
        if self.status is None:
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(ProcessLookupError):
                        groups.add(os.getpgid(child.pid))
        return groups

    async def _drain(self, stderr: asyncio.StreamReader) -> None:
        while data := await stderr.read(65536):
            self._last_words = (self._last_words + data)[-_STDERR_BYTES_KEPT:]


def _signal(groups: set[int], number: signal.Signals) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
