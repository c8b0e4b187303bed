"""`ck run`: one worker, in this process."""

import asyncio
import logging
import select
import sys
from contextlib import ExitStack
from dataclasses import replace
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
from calfkit_cli.settings.connection import address_of, connect
from calfkit_cli.settings.environment import load_env
from calfkit_cli.settings.targets import load_nodes
from calfkit_client.broker.provisioning import ProvisioningConfig
from calfkit_client.client import Client, connection_of
from calfkit_client.provisioner import topics_for_nodes
from calfkit_core.formats.topics import AGENTS
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.worker import Worker

logger = logging.getLogger("calfkit.ck")

_LIKELY_IMPORTS = (
    "calfkit_worker.nodes.agent.agent",
    "pydantic_ai.models.openai",
    "pydantic_ai.models.anthropic",
)


def serve(job: Job) -> None:
    load_env(Path(job.env_file) if job.env_file else None)
    nodes = load_nodes(job.targets, Path(job.app_dir))
    if not logging.root.handlers:  # The application may have set logging up as it was imported.
        log_to_stderr(LOG_LAYOUT)
    logger.setLevel(logging.INFO)
    asyncio.run(_serve(job, nodes))


async def _serve(job: Job, nodes: list[BaseNodeDef]) -> None:
    async with connect(job.host, app_dir=Path(job.app_dir), idempotent=job.idempotent) as client:
        if job.provision:
            connection, provisioning = connection_of(client), await _provisioning(client, nodes)
            connection.settings = replace(connection.settings, provisioning=provisioning)
        with checking_input():
            worker = Worker(client, nodes, job.max_workers, job.group_id)
        names = [node.name for node in nodes]
        pulse = Pulse(worker.health, names)

        async def announce() -> None:
            await worker.wait_until_serving()
            pulse.note()  # Whoever reads the next line may probe at once.
            logger.info("Serving %s on %s.", ", ".join(names), address_of(client))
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


async def _provisioning(client: Client, nodes: list[BaseNodeDef]) -> ProvisioningConfig:
    if given := connection_of(client).settings.provisioning:
        return replace(given, enabled=True)
    # A bare config means one replica. With none, topics are replicated as the cluster allows.
    await connection_of(client).transport.start()
    await connection_of(client).topics.require(topics_for_nodes(nodes))
    found = await connection_of(client).transport.describe([AGENTS])
    return ProvisioningConfig(enabled=True, replication_factor=found[AGENTS].replicas)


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
