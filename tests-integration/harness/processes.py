"""Programs that a test runs in processes of their own."""

import signal
import sys
import textwrap
from pathlib import Path

from calfkit_cli.processes import spawn_owned
from harness.isolation import clean_environment
from harness.waiting import eventually


class Process:
    """A running program. It cannot outlive pytest, even when pytest is killed."""

    def __init__(self, command, log, *, env, cwd):
        self.log = log
        with log.open("wb") as output:
            self._child = spawn_owned(command, env=env, cwd=cwd, stdout=output, stderr=output)
        self.pid = self._child.pid

    @property
    def output(self):
        """All that it has written so far, to stdout and stderr."""
        return self.log.read_text(errors="replace")

    @property
    def returncode(self):
        return self._child.poll()

    def signal(self, number):
        self._child.send_signal(number)

    def kill(self):
        """SIGKILL it and its children, and return once it is gone."""
        self._child.kill()
        self._child.stdin.close()
        self._child.wait()

    async def stop(self, timeout=60):
        """Send SIGTERM, and return the exit status."""
        self.signal(signal.SIGTERM)
        return await self.wait(timeout)

    async def wait(self, timeout=60):
        await eventually(lambda: self.returncode is not None, timeout)
        return self.returncode

    async def wait_for(self, text, *, count=1, timeout=60):
        """Wait until the output holds `text`, `count` times. Fails at once if the program ends."""
        await eventually(lambda: self.has_printed(text, count), timeout)

    def has_printed(self, text, count=1):
        status = self.returncode
        if self.output.count(text) >= count:
            return True
        if status is not None:
            raise AssertionError(f"Exited with {status} before printing {text!r}:\n{self.output}")
        return False


class Processes:
    """Starts programs in `folder` with a clean environment, and kills them all on leaving."""

    def __init__(self, folder, home=None):
        self.folder = folder
        self.started = []
        self._env = clean_environment(home or folder) | {"PYTHONUNBUFFERED": "1"}

    def spawn(self, *command, env=None, cwd=None):
        """Start any command, without waiting. `env` is added to the clean environment."""
        log = self.folder / f"process-{len(self.started)}.log"
        command = [str(part) for part in command]
        process = Process(command, log, env=self._env | (env or {}), cwd=cwd or self.folder)
        self.started.append(process)
        return process

    async def start(self, script, *args, env=None, cwd=None, ready="ready\n", timeout=60):
        """Run a Python script, given as a `Path` or as source, and wait until it prints `ready`."""
        if not isinstance(script, Path):
            source, script = script, self.folder / f"script_{len(self.started)}.py"
            script.write_text(textwrap.dedent(source))
        process = self.spawn(sys.executable, script, *args, env=env, cwd=cwd)
        if ready:
            await process.wait_for(ready, timeout=timeout)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self.started:
            process.kill()
