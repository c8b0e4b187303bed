"""What a worker process is asked to do, and the note in which it says how that is going."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self


@dataclass(frozen=True, kw_only=True)
class Job:
    targets: list[str]
    host: str | None = None
    namespace: str | None = None
    app_dir: str
    env_file: str | None
    provision: bool
    max_workers: int
    group_id: str | None = None
    idempotent: bool = False
    health_port: int | None = None
    health_host: str | None = None
    status_file: str | None = None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class Status:
    state: Literal["starting", "serving", "paused", "failed"] = "starting"
    nodes: list[str] = field(default_factory=list)
    """Those last served."""

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**read_json(path) or {})

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))


def read_json(path: Path) -> Any:
    """Return `None` for a file that is missing, or that a power cut left empty."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_json(path: Path, value: object) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)
