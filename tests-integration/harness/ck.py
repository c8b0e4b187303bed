"""Runs `ck` as a user does: from a shell, or at a terminal."""

import asyncio
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import textwrap
from contextlib import suppress
from pathlib import Path

from harness.isolation import clean_environment
from harness.waiting import eventually

CK = str(Path(sys.executable).with_name("ck"))

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Shell:
    """A user's folder and home. `address` is their `CALFKIT_MESH_URL`, so no default is tried."""

    def __init__(self, folder, address):
        self.folder = folder
        self.address = address
        self.env = clean_environment(folder / ".home") | {"CALFKIT_MESH_URL": address}

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def run(self, *args, status=0, stdin="", env=None, program=(CK,)):
        """Run a command to its end, and check its exit status. `None` in `env` unsets."""
        merged = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        done = subprocess.run(
            [*program, *map(str, args)],
            input=stdin,
            env=merged,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    async def ck(self, *args, **options):
        """As `run`, while the test's own workers go on serving."""
        return await asyncio.to_thread(self.run, *args, **options)

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def refuses(self, *args, status=1, **options):
        """Return the one line of an expected error."""
        done = self.run(*args, status=status, **options)
        assert done.stdout == ""
        [line] = done.stderr.splitlines()
        return line

    def spawn(self, processes, *args, env=None):
        return processes.spawn(CK, *args, env=self.env | (env or {}), cwd=self.folder)


class Terminal:
    """`ck` on a pseudo-terminal. `raw` is every character that it sent to the screen."""

    def __init__(self, shell, *args):
        self._master, screen = pty.openpty()
        fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        self._child = subprocess.Popen(
            [CK, *args],
            stdin=screen,
            stdout=screen,
            stderr=screen,
            cwd=shell.folder,
            env=shell.env | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(screen)
        os.set_blocking(self._master, False)
        self._received = b""
        self._read_to = 0

    @property
    def raw(self):
        with suppress(OSError):
            while data := os.read(self._master, 65536):
                self._received += data
        return self._received.decode(errors="replace")

    @property
    def text(self):
        return _ESCAPE.sub("", self.raw).replace("\r", "")

    async def expect(self, *texts):
        """Wait for these, in order, after whatever was expected last."""
        for text in texts:
            found = await eventually(lambda text=text: self._find(text), 60)
            self._read_to = found

    def _find(self, text):
        ended = self._child.poll() is not None
        at = self.text.find(text, self._read_to)
        assert at >= 0 or not ended, f"ck ended before it showed {text!r}"
        return at >= 0 and at + len(text)

    def type(self, keys):
        os.write(self._master, keys.encode(errors="surrogateescape"))

    async def say(self, message):
        await self.expect("you>")
        self.type(message + "\r")

    async def wait(self):
        await eventually(lambda: self.raw and self._child.poll() is not None, 60)
        return self._child.returncode

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        print(self.text)
        self._child.kill()
        self._child.wait()
        os.close(self._master)
