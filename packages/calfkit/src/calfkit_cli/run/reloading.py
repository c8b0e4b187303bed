"""`--reload`: keeps a worker in a child process, and replaces it after each edit."""

import importlib.util
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import watchfiles

from calfkit_cli.output.problems import reported
from calfkit_cli.output.terminal import LOG_LAYOUT, log_to_stderr
from calfkit_cli.processes import python_command, spawn_owned
from calfkit_cli.run.job import Job, Status
from calfkit_cli.settings import environment, targets

logger = logging.getLogger("calfkit.ck")

RELOAD = signal.SIGUSR1
"""Has the effect of an edit."""
PAUSE = signal.SIGUSR2
"""Stops the worker until the next edit."""

_TICK_MS = 200


def supervise(job: Job) -> None:
    """Return when told to stop. If the first start fails, exit as it did."""
    log_to_stderr(LOG_LAYOUT)
    logger.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory(prefix="ck-") as scratch:
        status_file = Path(job.status_file or f"{scratch}/status")
        _Supervisor(replace(job, status_file=str(status_file)), status_file).run()


class _Spare:
    """The next worker's process. It imports the libraries, which is most of a start, and waits."""

    def __init__(self, job: Job) -> None:
        # The second of the pair is never descriptor 3, which `spawn_owned` closes.
        self._gate, theirs = socket.socketpair()
        with theirs:
            command = python_command("calfkit_cli.run.serving", job.encode(), str(theirs.fileno()))
            self.process = spawn_owned(
                command, env=environment.INHERITED, pass_fds=[theirs.fileno()]
            )

    def release(self) -> "subprocess.Popen[bytes]":
        with suppress(BrokenPipeError), self._gate:
            self._gate.send(b"go")
        return self.process

    def discard(self) -> None:
        self._gate.close()
        self.process.kill()
        self.process.communicate()


class _Supervisor:
    def __init__(self, job: Job, status_file: Path) -> None:
        self._job = job
        self._status_file = status_file
        self._env_file = Path(job.env_file or environment.DEFAULT_FILE).resolve()
        self._stopping = False
        self._requests: deque[int] = deque()
        self._report("starting")
        self._child = _Spare(job).release()
        self._spare: _Spare | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_stop)
        for number in (RELOAD, PAUSE):
            signal.signal(number, lambda number, _: self._requests.append(number))

    def run(self) -> None:
        try:
            for changes in watchfiles.watch(
                *self._folders(),
                watch_filter=self._matters,
                rust_timeout=_TICK_MS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                if self._stopping:
                    break
                request = self._requests.popleft() if self._requests else None
                paths = sorted({path for _, path in changes})
                if request == PAUSE:
                    self._pause(paths)
                elif paths or request == RELOAD:
                    self._reload(paths)
                elif self._child.poll() is not None:
                    self._on_exit()
                if not self._spare and Status.read(self._status_file).state != "starting":
                    self._spare = _Spare(self._job)
        finally:
            if self._spare:
                self._spare.discard()
            self._stop()

    def _folders(self) -> list[Path]:
        app_dir = Path(self._job.app_dir).resolve()
        sources = (targets.split(target)[0] for target in self._job.targets)
        files = (targets.file_of(s, app_dir) for s in sources if targets.is_path(s))
        folders = {app_dir, *(file.parent for file in files)}
        if not any(map(self._env_file.is_relative_to, folders)):
            folders.add(self._env_file.parent)
        # With none, the child is about to say which path is wrong.
        return [folder for folder in folders if folder.is_dir()] or [self._status_file.parent]

    def _matters(self, change: watchfiles.Change, path: str) -> bool:
        return Path(path) == self._env_file or watchfiles.PythonFilter()(change, path)

    def _stop(self) -> None:
        if not self._stopping:
            self._child.terminate()
        self._child.wait()
        if self._child.stdin:
            self._child.stdin.close()

    def _pause(self, paths: list[str]) -> None:
        logger.info("Pausing until the broker is back.")
        self._stop()
        _forget_bytecode(paths)
        self._report("paused")

    def _reload(self, paths: list[str]) -> None:
        cause = ", ".join(map(os.path.relpath, paths[:3])) or "The broker"
        logger.info("%s changed. Reloading.", cause)
        self._report("starting")
        _forget_bytecode(paths)
        if not self._spare or self._spare.process.poll() is not None:
            self._spare = _Spare(self._job)
        self._stop()
        self._report("starting")  # The last one may have got as far as serving meanwhile.
        self._child, self._spare = self._spare.release(), None
        if self._stopping:
            self._child.terminate()

    def _on_exit(self) -> None:
        status = Status.read(self._status_file)
        if not status.nodes:
            sys.exit(max(self._child.returncode, 1))
        if status.state not in ("failed", "paused"):
            logger.error("The worker has stopped. It will start again after the next edit.")
            self._report("failed")

    def _report(self, state: Literal["starting", "paused", "failed"]) -> None:
        replace(Status.read(self._status_file), state=state).write(self._status_file)

    def _on_stop(self, *_: object) -> None:
        self._stopping = True
        self._child.terminate()  # As for `ck run`, a second signal skips the wait for steps.


def _forget_bytecode(paths: Iterable[str]) -> None:
    """Python trusts it after an edit that keeps a file's size and second."""
    for path in paths:
        if path.endswith(".py"):
            Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)


if __name__ == "__main__":
    with reported():
        supervise(Job.decode(sys.argv[1]))
