"""`ck call`: one run, for a script."""

import asyncio
import sys
from pathlib import Path

from calfkit_cli.chat.asking import approvals_of, note_approval, note_failure, require_online
from calfkit_cli.chat.files import read_file, read_prompt
from calfkit_cli.output.problems import Problem, UsageProblem, checking_input
from calfkit_cli.output.terminal import note
from calfkit_cli.output.text import inert
from calfkit_cli.settings.connection import INBOX, connect, log_briefly
from calfkit_cli.settings.destination import Destination
from calfkit_client.client import Client
from calfkit_client.runs.prompts import Prompt
from calfkit_core.exceptions import ClientTimeoutError, NodeFaultError
from calfkit_core.ids import new_id
from calfkit_core.limits import check_seconds


def call(
    name: str, prompt: str, paths: list[Path], destination: Destination, timeout: float | None
) -> None:
    log_briefly()
    with checking_input():
        check_seconds("--timeout", timeout)
    client = connect(destination, inbox=INBOX)
    if prompt == "-":
        prompt = read_prompt(sys.stdin.buffer.read).rstrip("\r\n")
    if not prompt.strip():
        raise UsageProblem("The prompt is empty. Give one, or - to read it from stdin.")
    asked: Prompt = [prompt, *map(read_file, paths)]
    run_id = new_id()
    try:
        print(inert(asyncio.run(_call(client, name.strip(), asked, run_id, destination, timeout))))
    except NodeFaultError as error:
        note_failure(error.report, run_id, destination)
        sys.exit(1)
    except ClientTimeoutError:
        trace, cancel = (destination.command(verb, run_id) for verb in ("trace", "cancel"))
        message = f"No answer in {timeout:g} s. The run goes on. See it with `{trace}`"
        raise Problem(f"{message}, or stop it with `{cancel}`.") from None


async def _call(
    client: Client,
    name: str,
    prompt: Prompt,
    run_id: str,
    destination: Destination,
    timeout: float | None,
) -> str:
    async def tell_of_approvals() -> None:
        async for approval in approvals_of(client, run_id):
            note_approval(approval, destination)

    async with client:
        await require_online(client, name)
        telling = asyncio.create_task(tell_of_approvals())
        try:
            with checking_input():
                handle = await client.agent(name).start(prompt, correlation_id=run_id)
            if sys.stderr.isatty():
                note(f"Run {run_id}")
            return (await handle.result(timeout=timeout)).output
        except asyncio.CancelledError:
            await client.cancel(run_id)
            note(f"Cancelled run {run_id}.")
            raise
        finally:
            telling.cancel()
