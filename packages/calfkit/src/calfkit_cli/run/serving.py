"""`ck run`: one worker, in this process."""

import asyncio
import logging
import select
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from calfkit_cli.output.problems import (
    Problem,
    checking_input,
    describe_user_error,
    explain,
    reported,
)
from calfkit_cli.output.terminal import LOG_LAYOUT, log_to_stderr
from calfkit_cli.run.job import Job, Status
from calfkit_cli.run.probes import Pulse, answering_probes
from calfkit_cli.settings.connection import connect, location_of
from calfkit_cli.settings.destination import set_up
from calfkit_cli.settings.targets import load_nodes
from calfkit_client.client import Client
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.worker import Worker

logger = logging.getLogger("calfkit.ck")

_LIKELY_IMPORTS = (
    "calfkit_worker.nodes.agent.agent",
    "pydantic_ai.models.openai",
    "pydantic_ai.models.anthropic",
)


def serve(job: Job) -> None:
    destination = set_up(job.host, job.namespace, Path(job.env_file) if job.env_file else None)
    nodes = load_nodes(job.targets, Path(job.app_dir))
    if not logging.root.handlers:  # The application may have set logging up as it was imported.
        log_to_stderr(LOG_LAYOUT)
    logger.setLevel(logging.INFO)
    client = connect(
        destination, app_dir=Path(job.app_dir), idempotent=job.idempotent, provision=job.provision
    )
    asyncio.run(_serve(job, client, nodes))


async def _serve(job: Job, client: Client, nodes: list[BaseNodeDef]) -> None:
    async with client:
        with checking_input():
            worker = Worker(client, nodes, job.max_workers, job.group_id)
        names = [node.name for node in nodes]
        pulse = Pulse(worker.health, names)

        async def announce() -> None:
            await worker.wait_until_serving()
            pulse.note()  # Whoever reads the next line may probe at once.
            logger.info("Serving %s on %s.", ", ".join(names), location_of(client))
            if job.status_file:
                Status("serving", names).write(Path(job.status_file))

        with ExitStack() as stack:
            stack.callback(asyncio.create_task(announce()).cancel)
            if job.health_port:
                stack.callback(asyncio.create_task(pulse.keep_noting()).cancel)
                stack.enter_context(answering_probes(pulse, job.health_host, job.health_port))
            await _run(worker)


async def _run(worker: Worker) -> None:
    try:
        await worker.run()
    except Exception as error:
        # A hook's own OSError is not the broker's, and needs its line to be understood.
        known = None if _is_builtin(error) else explain(error)
        raise Problem(known or f"The worker failed. {describe_user_error(error)}") from error


def _is_builtin(error: Exception) -> bool:
    return type(error).__module__ == "builtins"


def _is_released(gate: int) -> bool:
    """Load what an application is likely to need, until `--reload` asks for this process."""
    for module in _LIKELY_IMPORTS:
        if not select.select([gate], [], [], 0)[0]:
            import_module(module)
    with open(gate, "rb") as pipe:
        return bool(pipe.read())


if __name__ == "__main__" and _is_released(int(sys.argv[2])):
    with reported():
        serve(Job.decode(sys.argv[1]))
