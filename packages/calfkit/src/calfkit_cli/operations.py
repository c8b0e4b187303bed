"""An operator's small jobs: topics, approvals, cancels and dead letters."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from calfkit_cli.asking import request_text
from calfkit_cli.connection import INBOX, connect, log_briefly
from calfkit_cli.problems import Problem, checking_input
from calfkit_cli.steps import PREVIEW_CHARS, fault_text
from calfkit_cli.targets import load_nodes
from calfkit_cli.terminal import say, show_json, show_table
from calfkit_cli.text import counted, one_line
from calfkit_client.client import Client
from calfkit_client.deadletters import DeadLetter, read_dead_letters, replay
from calfkit_client.provisioner import TopicProvisioner, topics_for_nodes
from calfkit_core import topics
from calfkit_core.events import Allow, Deny
from calfkit_core.limits import check_correlation_id

_ResultT = TypeVar("_ResultT")


def on_mesh(
    host: str | None, work: Callable[[Client], Awaitable[_ResultT]], app_dir: Path = Path()
) -> _ResultT:
    async def connected(client: Client) -> _ResultT:
        async with client:
            return await work(client)

    log_briefly()
    return asyncio.run(connected(connect(host, app_dir=app_dir)))


def list_topics(targets: list[str], app_dir: Path, as_json: bool) -> None:
    specs = map(connect(None, app_dir=app_dir)._topics.spec, _topics_of(targets, app_dir))
    listed: list[dict[str, Any]] = [
        {"topic": s.name, "partitions": s.partitions, "replicas": s.replicas, "settings": s.configs}
        for s in specs
    ]
    if as_json:
        return show_json(listed)
    for row in listed:
        row["replicas"] = row["replicas"] or "up to 3"
        row["settings"] = " ".join(f"{name}={value}" for name, value in row["settings"].items())
    return show_table(listed, empty="")


def provision(targets: list[str], app_dir: Path, host: str | None) -> None:
    wanted = _topics_of(targets, app_dir)
    report = on_mesh(host, lambda client: TopicProvisioner(client).provision(wanted), app_dir)
    for topic in report.created:
        say(f"Created {topic}")
    say(f"{counted(len(report.created), 'topic')} created, {len(report.existing)} there already.")
    if report.unauthorized:
        refused = ", ".join(report.unauthorized)
        raise Problem(f"This user may not create {refused}. Grant it Create on them.")


def _topics_of(targets: list[str], app_dir: Path) -> list[str]:
    own = topics_for_nodes(load_nodes(targets, app_dir)) if targets else []
    return list(dict.fromkeys([*own, *topics.TABLES, topics.DEAD_LETTERS, INBOX]))


def list_approvals(host: str | None, as_json: bool) -> None:
    pending = on_mesh(host, lambda client: client.approvals.list())
    if as_json:
        return show_json(
            [
                {"id": p.id, "correlation_id": p.correlation_id, "agent": p.agent}
                | {"tool": p.request.tool, "detail": p.request.detail}
                for p in pending
            ]
        )
    rows = [
        {"id": p.id, "run": p.correlation_id, "agent": p.agent, "call": request_text(p)}
        for p in pending
    ]
    return show_table(rows, empty="No call is waiting for approval.")


def allow(approval_id: str, host: str | None) -> None:
    on_mesh(host, lambda client: client.approvals.resolve(approval_id, Allow()))
    say("Allowed.")


def deny(approval_id: str, reason: str | None, host: str | None) -> None:
    on_mesh(host, lambda client: client.approvals.resolve(approval_id, Deny(reason)))
    say("Denied.")


def cancel(run_id: str, host: str | None) -> None:
    with checking_input():
        run_id = check_correlation_id(run_id.strip())
    on_mesh(host, lambda client: client.cancel(run_id))
    say(f"Asked every worker to stop run {run_id}, if it is under way.")


def list_dead_letters(host: str | None, as_json: bool) -> None:
    letters = on_mesh(host, lambda client: read_dead_letters(client._transport))
    if as_json:
        return show_json(list(map(_letter_as_json, letters)))
    rows = [
        {
            "id": letter.record.offset,
            "time": _time_of(letter),
            "node": letter.cause.node,
            "replayable": "yes" if letter.is_replayable else "no",
            "fault": one_line(fault_text(letter.cause.report), PREVIEW_CHARS),
        }
        for letter in letters
    ]
    return show_table(rows, empty="There are no dead letters.")


def replay_dead_letters(ids: list[int], host: str | None) -> None:
    async def work(client: Client) -> None:
        letters = {d.record.offset: d for d in await read_dead_letters(client._transport)}
        for number in ids:  # All are checked before any is sent.
            if number not in letters:
                raise Problem(f"There is no dead letter {number}. List them with `ck deadletters`.")
            if not letters[number].is_replayable:
                raise Problem(
                    f"Dead letter {number} holds no call, so it cannot be replayed. Read it with "
                    "`ck deadletters --json`."
                )
        for number in dict.fromkeys(ids):
            await replay(client._transport, letters[number])
            say(f"Replayed {number} to {letters[number].cause.node}.")

    on_mesh(host, work)


def _letter_as_json(letter: DeadLetter) -> dict[str, Any]:
    origin, record = letter.cause.origin, letter.record
    return {
        "id": record.offset,
        "time": _time_of(letter),
        "node": letter.cause.node,
        "replayable": letter.is_replayable,
        "fault": letter.cause.report.model_dump(mode="json"),
        "origin": origin and origin.model_dump(include={"topic", "partition", "offset"}),
        "key": (record.key or b"").decode(errors="backslashreplace"),
        "value": (record.value or b"").decode(errors="backslashreplace"),
    }


def _time_of(letter: DeadLetter) -> str:
    return f"{datetime.fromtimestamp(letter.record.timestamp / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
