"""Processes that end with their owner, and processes that a later command can find again."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from calfkit_core.polling import poll_blocking

# The kernel closes the owner's end of the pipe however the owner dies. A subshell waits for that
# and kills its own process group, while `exec` leaves the command with the pid that Popen saw.
_LIFELINE = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null'

# Linux derives start times from the boot time, which moves when the clock is corrected.
_CLOCK_SLACK = 2.0


def spawn_owned(
    command: Sequence[str | os.PathLike[str]], **popen: Any
) -> "subprocess.Popen[bytes]":
    """Start a process that is killed, with its children, when this one ends or closes its `stdin`.

    Ctrl-C in the terminal does not reach it, so the owner can stop things in order.
    """
    wrapped = ["/bin/sh", "-c", _LIFELINE, "sh", *command]
    return subprocess.Popen(wrapped, stdin=subprocess.PIPE, start_new_session=True, **popen)


def spawn_detached(command: Sequence[str], **popen: Any) -> "subprocess.Popen[bytes]":
    """Start a process that outlives this one and its terminal."""
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **popen)


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps a user's own `json.py` or `random.py` from standing in for the library's.
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


@dataclass(frozen=True, slots=True)
class ProcessIdentity:
    """A pid, with the start time that tells its process from a later one given the same pid.

    Store it with `dataclasses.asdict`, and restore it with `ProcessIdentity(**stored)`.
    """

    pid: int
    created: float

    @classmethod
    def of(cls, pid: int) -> "ProcessIdentity":
        return cls(pid, psutil.Process(pid).create_time())

    def is_running(self) -> bool:
        return self._find() is not None

    def signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            if process := self._find():
                process.send_signal(number)

    def stop(self, grace: float = 5) -> None:
        """Ask the process to end, and kill it after `grace` seconds. Do nothing if it is gone."""
        with suppress(psutil.NoSuchProcess):
            if process := self._find():
                process.terminate()
                process.resume()  # A suspended process would not see the request.
                if not self._ends_within(grace):
                    process.kill()
                    self._ends_within(5)

    def _find(self) -> psutil.Process | None:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.created) <= _CLOCK_SLACK
            # A zombie's other threads hold its sockets until they too have gone.
            if same and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                return process
        return None

    def _ends_within(self, seconds: float) -> bool:
        # psutil's own wait would take a child's exit status away from its Popen.
        return poll_blocking(lambda: not self.is_running(), every=0.01, seconds=seconds)
