"""What `ck dev` has started at one address, kept on disk for later commands to find."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from calfkit_cli.processes import ProcessIdentity
from calfkit_cli.run.job import Job, Status, read_json, write_json


@dataclass(frozen=True)
class DevWorker:
    """A `ck dev run`, past or present."""

    folder: Path
    job: Job
    process: ProcessIdentity

    @property
    def label(self) -> str:
        return " ".join(self.job.targets)

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def status(self) -> Status:
        return Status.read(self.folder / "status.json")

    def answers_to(self, name: str) -> bool:
        return name in (self.label, *self.job.targets, *self.status.nodes)

    def save(self) -> None:
        record = {"job": asdict(self.job), "process": asdict(self.process)}
        write_json(self.folder / "worker.json", record)


@dataclass(frozen=True)
class DevConsole:
    """A namespace's console, past or present."""

    token: str
    port: int
    link: str
    process: ProcessIdentity | None

    def is_running(self) -> bool:
        return self.process is not None and self.process.is_running()


class DevState:
    def __init__(self, address: str) -> None:
        self.address = address
        root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        self.folder = root / "calfkit" / re.sub(r"[^\w.-]", "_", address)
        self.broker_log = self.folder / "broker.log"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps two commands from starting the same thing."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def broker(self) -> ProcessIdentity | None:
        """Return the broker that `ck dev` started, if that very process still runs."""
        stored = read_json(self.folder / "broker.json")
        process = ProcessIdentity(**stored) if stored else None
        return process if process and process.is_running() else None

    def save_broker(self, process: ProcessIdentity) -> None:
        write_json(self.folder / "broker.json", asdict(process))

    def console(self, namespace: str | None) -> DevConsole | None:
        if not (stored := read_json(self._console_file(namespace))):
            return None
        process = stored.pop("process")
        return DevConsole(**stored, process=process and ProcessIdentity(**process))

    def save_console(self, namespace: str | None, console: DevConsole) -> None:
        self.folder.chmod(0o700)  # It is about to hold a token.
        write_json(self._console_file(namespace), asdict(console))

    def release_console(self, namespace: str | None, pid: int) -> None:
        """Note that this process is about to end, so that no new worker counts on it."""
        console = self.console(namespace)
        if console and console.process and console.process.pid == pid:
            self.save_console(namespace, replace(console, process=None))

    def console_log(self, namespace: str | None) -> Path:
        return self._console_file(namespace).with_suffix(".log")

    def _console_file(self, namespace: str | None) -> Path:
        return self.folder / f"console-{namespace or ''}.json"

    def folder_for(self, job: Job) -> Path:
        key = repr((job.app_dir, sorted(job.targets), job.namespace or None)).encode()
        return self.folder / f"worker-{hashlib.sha256(key).hexdigest()[:12]}"

    def workers(self) -> list[DevWorker]:
        found = [
            DevWorker(path.parent, Job(**stored["job"]), ProcessIdentity(**stored["process"]))
            for path in self.folder.glob("worker-*/worker.json")
            if (stored := read_json(path))
        ]
        return sorted(found, key=lambda worker: worker.process.created)

    def running_workers(self) -> list[DevWorker]:
        return [worker for worker in self.workers() if worker.process.is_running()]
