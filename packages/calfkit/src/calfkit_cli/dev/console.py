"""The console of `ck dev`. A namespace has one, for as long as any of its workers runs."""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from calfkit_cli.dev.state import DevConsole, DevState
from calfkit_cli.output.problems import reported
from calfkit_cli.processes import ProcessIdentity, python_command, spawn_detached
from calfkit_cli.run.job import Job
from calfkit_cli.serve.listening import link_to, listen_nearby
from calfkit_cli.serve.tokens import new_token
from calfkit_cli.settings import environment
from calfkit_cli.settings.destination import set_up

_LOOK_EVERY = 1.0


def ensure_console(state: DevState, job: Job) -> DevConsole:
    """Call it under the state's lock. The last link goes on working, if its port is free."""
    last = state.console(job.namespace)
    if last and last.is_running():
        return last
    token = last.token if last else new_token()
    with (
        listen_nearby(last.port) if last else listen_nearby() as listener,
        state.console_log(job.namespace).open("wb") as log,
    ):
        arguments = state.address, job.encode(), str(listener.fileno())
        child = spawn_detached(
            python_command("calfkit_cli.dev.console", *arguments),
            env=environment.INHERITED,
            pass_fds=[listener.fileno()],
            stdout=log,
            stderr=log,
        )
        port, process = listener.getsockname()[1], ProcessIdentity.of(child.pid)
        console = DevConsole(token, port, link_to(listener, token), process)
    state.save_console(job.namespace, console)
    return console


def stop_idle_consoles(state: DevState) -> None:
    with state.locked():
        known = {worker.job.namespace or "" for worker in state.workers()}
        busy = {worker.job.namespace or "" for worker in state.running_workers()}
        idle = list(map(state.console, known - busy))
    for console in idle:
        if console and console.process:
            console.process.stop()


def _serve(state: DevState, job: Job, listener: socket.socket) -> None:
    def is_wanted() -> bool:
        """A worker that was killed has stopped nothing."""
        with state.locked():
            if any(worker.job.namespace == job.namespace for worker in state.running_workers()):
                return True
            state.release_console(job.namespace, os.getpid())
            return False

    threading.Thread(target=_end_unless, args=[is_wanted], daemon=True).start()
    # To load the server would slow the workers' start, and many never open the link.
    select.select([listener], [], [])
    import asyncio

    from calfkit_cli.serve.command import set_up_logging
    from calfkit_cli.serve.hosting import host, operators_app
    from calfkit_cli.settings.connection import connect

    async def run(token: str) -> None:
        destination = set_up(job.host, job.namespace, Path(job.env_file) if job.env_file else None)
        async with connect(destination, app_dir=Path(job.app_dir)) as client:
            await host(operators_app(client, token), listener, lambda: None)

    set_up_logging()
    with state.locked():
        console = state.console(job.namespace)
    if console:
        asyncio.run(run(console.token))


def _end_unless(is_wanted: Callable[[], bool]) -> None:
    try:
        while is_wanted():
            time.sleep(_LOOK_EVERY)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    with reported():
        _address, _job, _descriptor = sys.argv[1:]
        _serve(DevState(_address), Job.decode(_job), socket.socket(fileno=int(_descriptor)))
