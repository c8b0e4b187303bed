"""`ck deadletters`: the records that no node could handle."""

from datetime import UTC, datetime
from typing import Any

from calfkit_cli.output.problems import Problem
from calfkit_cli.output.steps import PREVIEW_CHARS, fault_text
from calfkit_cli.output.terminal import say, show_json, show_table
from calfkit_cli.output.text import one_line, utc_text
from calfkit_cli.settings.connection import on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_client.broker.pieces import whole
from calfkit_client.broker.transport import Record
from calfkit_client.client import Client, connection_of
from calfkit_client.control.deadletters import DeadLetter, replay, visible_dead_letters


def list_dead_letters(destination: Destination, as_json: bool) -> None:
    if as_json:
        return show_json(on_mesh(destination, _letters_as_json))
    letters = on_mesh(destination, lambda client: visible_dead_letters(connection_of(client)))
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


def replay_dead_letters(ids: list[int], destination: Destination) -> None:
    async def work(client: Client) -> None:
        found = await visible_dead_letters(connection_of(client))
        letters = {letter.record.offset: letter for letter in found}
        for number in ids:  # All are checked before any is sent.
            if number not in letters:
                raise Problem(f"There is no dead letter {number}. List them with `ck deadletters`.")
            if not letters[number].is_replayable:
                raise Problem(
                    f"Dead letter {number} holds no call, so it cannot be replayed. Read it with "
                    "`ck deadletters --json`."
                )
        for number in dict.fromkeys(ids):
            await replay(connection_of(client).transport, letters[number])
            say(f"Replayed {number} to {letters[number].cause.node}.")

    on_mesh(destination, work)


async def _letters_as_json(client: Client) -> list[dict[str, Any]]:
    connection = connection_of(client)
    letters = await visible_dead_letters(connection)
    return [_as_json(each, await whole(connection.transport, each.record)) for each in letters]


def _as_json(letter: DeadLetter, record: Record) -> dict[str, Any]:
    origin = letter.cause.origin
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
    return utc_text(datetime.fromtimestamp(letter.record.timestamp / 1000, UTC))
