"""Starts, shows and stops the broker and the workers at one address."""

import os
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from calfkit_cli.dev.broker import start_broker
from calfkit_cli.dev.console import ensure_console, stop_idle_consoles
from calfkit_cli.dev.state import DevState, DevWorker
from calfkit_cli.output.problems import Problem, UsageProblem
from calfkit_cli.output.terminal import note, say, show_json, show_table
from calfkit_cli.processes import ProcessIdentity, python_command, spawn_detached
from calfkit_cli.run.job import Job
from calfkit_cli.run.reloading import PAUSE, RELOAD, supervise
from calfkit_cli.serve.listening import MISSING_EXTRA, has_server
from calfkit_cli.settings import environment
from calfkit_cli.settings.connection import locate
from calfkit_cli.settings.destination import Destination
from calfkit_client.broker.urls import host_and_port
from calfkit_core.polling import poll_blocking

_LOOPBACK = ("localhost", "127.0.0.1")
_STOP_SECONDS = 35  # A worker gives its steps 25.


class DevMesh:
    def __init__(self, destination: Destination, app_dir: Path) -> None:
        self._ck = destination.command
        self._ck_for_broker = Destination(destination.host).command
        self._location = locate(destination, app_dir)
        self._servers, self._namespace = self._location
        self._address = ",".join(self._servers)
        name, port = host_and_port(self._servers[0])
        self._local_port = port if name in _LOOPBACK else None
        self._state = DevState(f"127.0.0.1:{port}" if self._local_port else self._servers[0])

    def ensure_broker(self) -> bool:
        """Return whether it had to be started."""
        with self._state.locked():
            if self._state.broker() or self._is_reachable():
                return False
            if self._local_port is None:
                raise Problem(
                    f"No broker answers at {self._address}, and ck starts one only on localhost. "
                    "Start that one, or use --host localhost:PORT."
                )
            paused = self._pause_workers()
            self._state.broker_log.unlink(missing_ok=True)
            broker = start_broker(self._local_port, log=self._state.broker_log, detached=True)
            self._state.save_broker(broker.process)
            for worker in paused:
                worker.process.signal(RELOAD)
        down = self._ck_for_broker("dev", "down")
        note(f"Started a broker at {broker.address}. Stop it with: {down}")
        return True

    def stop_broker(self) -> None:
        with self._state.locked():
            if broker := self._state.broker():
                self._pause_workers()
                broker.stop(grace=2)
                say(f"Stopped the broker at {self._address}.")
            else:
                say(f"No broker that ck dev started is running at {self._address}.")

    def restart_broker(self) -> None:
        if self._state.broker():
            self.stop_broker()
        if not self.ensure_broker():
            raise Problem(
                f"ck dev did not start the broker at {self._address}. Restart it yourself."
            )

    def show_broker(self, as_json: bool) -> bool:
        """Return whether one is running."""
        broker = self._broker_status()
        if as_json:
            show_json(broker)
        elif broker["pid"]:
            say(f"The broker at {self._address} is running, in process {broker['pid']}.")
        elif broker["running"]:
            say(f"A server that ck dev did not start answers at {self._address}.")
        else:
            start = self._ck_for_broker("dev", "mesh", "start")
            say(f"No broker is running at {self._address}. Start one with: {start}")
        return bool(broker["running"])

    def run(self, job: Job, *, detach: bool, with_console: bool) -> None:
        self.ensure_broker()
        job = replace(job, host=self._address, namespace=self._namespace or "")
        folder = self._state.folder_for(job)
        job = replace(job, status_file=str(folder / "status.json"))
        with self._state.locked():
            worker = next((w for w in self._state.running_workers() if w.folder == folder), None)
            if worker and not (detach and worker.job == job):
                stop = self._ck("dev", "stop", worker.job.targets[0])
                raise Problem(f"{worker.label} is running already. First stop it with: {stop}")
            if worker is None:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                pid = _detach(job, folder / "log") if detach else os.getpid()
                worker = DevWorker(folder, job, ProcessIdentity.of(pid))
                worker.save()
            console = ensure_console(self._state, job) if with_console and has_server() else None
        if detach:
            self._wait_until_serving(worker)
        if console:
            note(f"Console: {console.link}")
        elif with_console:
            note(f"There is no console. {MISSING_EXTRA}")
        if not detach:
            supervise(job)

    def stop_workers(self, names: list[str]) -> None:
        self._stop(
            self._named(self._in_namespace(self._state.running_workers()), names),
            str(self._location),
        )
        self._note_other_namespaces()

    def stop_every_worker(self) -> None:
        self._stop(self._state.running_workers(), self._address)

    def show_status(self, as_json: bool) -> None:
        workers = [
            {
                "targets": worker.job.targets,
                "state": (status := worker.status).state,
                "pid": worker.process.pid,
                "nodes": status.nodes,
                "folder": worker.job.app_dir,
            }
            for worker in self._in_namespace(self._state.running_workers())
        ]
        console = self._state.console(self._namespace)
        link = console.link if console and console.is_running() else None
        if as_json:
            return show_json({"broker": self._broker_status(), "console": link, "workers": workers})
        self.show_broker(as_json=False)
        if link:
            say(f"Console: {link}")
        rows = [
            {name: ", ".join(cell) if isinstance(cell, list) else cell for name, cell in w.items()}
            for w in workers
        ]
        show_table(rows, empty=f"No workers. Start one with: {self._ck('dev', 'run', 'TARGET')}")
        self._note_other_namespaces()
        if any(worker["state"] == "failed" for worker in workers):
            note(f"To see why a worker failed: {self._ck('dev', 'logs')}")
        return None

    def show_logs(self, names: list[str], follow: bool) -> None:
        logged = self._in_namespace([w for w in self._state.workers() if w.log.exists()])
        running = [worker for worker in logged if worker.process.is_running()]
        chosen = self._named(logged, names) if names else running or logged
        if not chosen:
            raise Problem(f"No worker on {self._location} has a log. Start one with ck dev run -d.")
        with ExitStack() as stack:
            files = [stack.enter_context(w.log.open(errors="replace", newline="")) for w in chosen]
            while True:
                for worker, file in zip(chosen, files, strict=True):
                    prefix = f"{worker.label} | " if len(chosen) > 1 else ""
                    for line in file:
                        say((prefix, "dim"), line.rstrip("\r\n"))
                if not follow:
                    return
                time.sleep(0.2)

    def _stop(self, chosen: list[DevWorker], where: str) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda worker: worker.process.stop(_STOP_SECONDS), chosen))
        stop_idle_consoles(self._state)
        for worker in chosen:
            say(f"Stopped {worker.label}.")
        if not chosen:
            say(f"No worker that ck dev started is running on {where}.")

    def _pause_workers(self) -> list[DevWorker]:
        """A worker must not bring one broker's offsets and groups to the next, which is empty."""
        workers = [worker for worker in self._state.running_workers() if worker.status.nodes]

        def active() -> list[DevWorker]:
            return [w for w in workers if w.process.is_running() and w.status.state != "paused"]

        for worker in active():
            worker.process.signal(PAUSE)
        poll_blocking(lambda: not active(), every=0.03, seconds=_STOP_SECONDS)
        return workers

    def _wait_until_serving(self, worker: DevWorker) -> None:
        def is_serving() -> bool:
            if (state := worker.status.state) == "failed":
                logs = self._ck("dev", "logs", worker.job.targets[0])
                raise Problem(f"{worker.label} failed after an edit. See why with: {logs}")
            if state != "serving" and not worker.process.is_running():
                note(worker.log.read_text(errors="replace").rstrip())
                sys.exit(_exit_status(worker.process.pid))
            return state == "serving"

        try:
            poll_blocking(is_serving, every=0.03)
        except KeyboardInterrupt:
            worker.process.signal(signal.SIGTERM)
            raise
        say(f"Serving {', '.join(worker.status.nodes)} on {self._location}.")
        note(f"Next: {self._ck('dev', 'chat')}, or {self._ck('dev', 'logs')}")

    def _named(self, workers: list[DevWorker], names: list[str]) -> list[DevWorker]:
        for name in names:
            if not any(worker.answers_to(name) for worker in workers):
                raise UsageProblem(
                    f"No worker has a target or a node named {name!r}. "
                    f"List them with: {self._ck('dev', 'status')}"
                )
        return [w for w in workers if not names or any(map(w.answers_to, names))]

    def _broker_status(self) -> dict[str, object]:
        ours = self._state.broker()
        running = bool(ours) or self._is_reachable()
        return {"address": self._address, "running": running, "pid": ours and ours.pid}

    def _is_reachable(self) -> bool:
        for server in self._servers:
            with suppress(OSError), socket.create_connection(host_and_port(server), 3):
                return True
        return False

    def _in_namespace(self, workers: list[DevWorker]) -> list[DevWorker]:
        return [worker for worker in workers if (worker.job.namespace or None) == self._namespace]

    def _note_other_namespaces(self) -> None:
        others = {worker.job.namespace or None for worker in self._state.running_workers()}
        for name in sorted(name or "" for name in others - {self._namespace}):
            status = self._ck_for_broker("dev", "status", "--namespace", name)
            note(f"Other workers serve {'another' if name else 'no'} namespace. See: {status}")


def _detach(job: Job, log: Path) -> int:
    command = python_command("calfkit_cli.run.reloading", job.encode())
    with log.open("ab") as output:
        return spawn_detached(command, env=environment.INHERITED, stdout=output, stderr=output).pid


def _exit_status(pid: int) -> int:
    with suppress(ChildProcessError):  # Another command started it.
        return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 1)
    return 1
