"""`ck runs`: list runs, and resume those that failed."""

import re
import sys
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Any, get_args

import typer

from calfkit_cli.output.problems import Problem, UsageProblem, checking_input
from calfkit_cli.output.steps import PREVIEW_CHARS, usage_text
from calfkit_cli.output.terminal import note, say, show_json, show_table
from calfkit_cli.output.text import counted, one_line, utc_text
from calfkit_cli.settings.connection import on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_client.client import Client, connection_of
from calfkit_client.connection import Connection
from calfkit_client.index.history import RunHistory
from calfkit_client.index.run_info import RunInfo, RunStatus
from calfkit_client.runs.catalog import failed_run, find_runs, send_resume, why_not_resumable
from calfkit_core.limits import check_correlation_id, check_node_name

_AGO = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([smhd])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@dataclass(frozen=True)
class Filters:
    agent: str | None
    status: RunStatus | None
    since: datetime | timedelta | None
    limit: int | None

    @classmethod
    def parse(
        cls, agent: str | None, status: str | None, since: str | None, limit: int | None
    ) -> "Filters":
        wanted: Any = None if status is None else status.strip().lower()
        if wanted not in (None, *get_args(RunStatus)):
            raise UsageProblem(f"--status is one of {', '.join(get_args(RunStatus))}.")
        with checking_input():
            agent = None if agent is None else check_node_name(agent.strip())
        return cls(agent, wanted, None if since is None else _time_in(since.strip()), limit)


def list_runs(filters: Filters, destination: Destination, as_json: bool) -> None:
    runs = on_mesh(destination, lambda client: client.runs.list(**vars(filters)))
    if as_json:
        return show_json(list(map(_as_json, runs)))
    show_table(list(map(_as_row, runs)), empty="No run matches.")
    if len(runs) == filters.limit:
        note(f"These are the newest {len(runs):,}. For more, raise --limit.")
    return None


def resume_runs(
    ids: list[str], filters: Filters, destination: Destination, *, ask: bool, as_json: bool
) -> None:
    if bool(ids) == any(value is not None for value in vars(filters).values()):
        raise UsageProblem("Give either the ids of runs, or filters such as --status failed.")
    if filters.status not in (None, "failed"):
        raise UsageProblem("Only failed runs can be resumed. Use --status failed.")
    with checking_input():
        ids = [check_correlation_id(each.strip()) for each in ids]

    async def choose(client: Client) -> list[RunHistory]:
        connection = connection_of(client)
        if ids:  # All are checked before any is sent.
            return [await failed_run(connection, each) for each in dict.fromkeys(ids)]
        return await _resumable(connection, filters)

    async def send(client: Client) -> None:
        for run in runs:
            await send_resume(connection_of(client), run)
            resumed.append({"correlation_id": run.last.correlation_id, "agent": run.start.agent})
            if not as_json:
                say(f"Resumed {run.last.correlation_id} at {run.last.node}.")

    runs = on_mesh(destination, choose)
    if not ids:
        note(f"{counted(len(runs), 'failed run')} to resume.")
        if runs and ask and sys.stdin.isatty() and not typer.confirm("Go on?", err=True):
            raise Problem("Nothing was resumed.")
    resumed: list[dict[str, str]] = []
    try:
        if runs:
            on_mesh(destination, send)
    finally:
        if as_json:
            show_json(resumed)


async def _resumable(connection: Connection, filters: Filters) -> list[RunHistory]:
    failed = await find_runs(connection, filters.agent, "failed", filters.since, filters.limit)
    now = connection.transport.now()
    runs = [run for run in reversed(failed) if not why_not_resumable(run, now)]
    if left := len(failed) - len(runs):
        note(f"Leaving {counted(left, 'failed run')} with no step to go on from.")
    return runs


def _time_in(text: str) -> datetime | timedelta:
    if ago := _AGO.fullmatch(text.lower()):
        return timedelta(**{_UNITS[ago[2]]: float(ago[1])})
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError, OSError):
        raise UsageProblem(
            f"--since {text!r:.80} is not a time. Write how long ago, as in 30m, 2h or 7d, or a "
            "time, as in 2030-01-31T09:00Z."
        ) from None


def _as_json(run: RunInfo) -> dict[str, Any]:
    times = {"started_at": run.started_at, "ended_at": run.ended_at}
    written = {name: at and at.isoformat(timespec="milliseconds") for name, at in times.items()}
    return asdict(run) | written


def _as_row(run: RunInfo) -> dict[str, object]:
    error = ": ".join(filter(None, [run.error_type, run.error_message]))
    detail = error if run.status == "failed" else ", ".join(run.waiting_for)
    return {
        "id": run.correlation_id,
        "agent": run.agent,
        "status": run.status,
        "started": utc_text(run.started_at),
        "took": run.ended_at and f"{(run.ended_at - run.started_at).total_seconds():.2f} s",
        "usage": usage_text(run.usage) or None,
        "detail": one_line(detail, PREVIEW_CHARS) or None,
    }
