"""Other durable runtimes, on loopback. Like Kafka, none waits for the disk before it answers."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.load import keep_busy
from benchmarks.speed.rounds import Contender, in_process
from harness import eventually, unique
from harness.isolation import AMBIENT, CACHE
from harness.names import free_port

RESTATE = "@restatedev/restate-server-linux-x64"
RESTATE_VERSION = "1.8.1"


def installed(program, *install):
    if not program.exists():
        subprocess.run(install, env=AMBIENT, check=True)
    return program


def from_conda_forge(package, program):
    create = "micromamba", "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"
    prefix = CACHE / package
    return installed(prefix / "bin" / program, *create, f"--prefix={prefix}", package)


def find_initdb():
    debians = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max(debians, default=None) or from_conda_forge("postgresql", "initdb")


@asynccontextmanager
async def postgres(rig):
    initdb, port, user = find_initdb(), free_port(), []
    with tempfile.TemporaryDirectory(prefix="calfkit-postgres-") as data:
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            shutil.chown(data, "nobody")
            user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        making = rig.processes.spawn(*user, initdb, "-U", "bench", "-E", "UTF8", data, cwd=data)
        assert await making.wait() == 0, making.output
        options = "-D", data, "-k", data, "-h", "127.0.0.1", "-p", port, "-c", "fsync=off"
        server = rig.processes.spawn(*user, initdb.with_name("postgres"), *options, cwd=data)
        try:
            await server.wait_for("ready to accept connections")
            yield f"postgresql://bench@127.0.0.1:{port}/bench"
        finally:
            server.signal(signal.SIGINT)
            await server.wait()


@asynccontextmanager
async def dbos(rig):
    """The caller invokes the workflow directly, which is quicker than any of DBOS's queues."""
    async with postgres(rig) as database, in_process("dbos", rig, database) as contender:
        yield contender


def start_restate(rig, ingress, admin):
    prefix = CACHE / f"restate-{RESTATE_VERSION}"
    install = "npm", "install", "--ignore-scripts", "--no-audit", f"--prefix={prefix}"
    program = prefix / "node_modules" / RESTATE / "bin/restate-server"
    settings = {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_INGRESS__BIND_ADDRESS": ingress,
        "RESTATE_ADMIN__BIND_ADDRESS": admin,
        "RESTATE_LOG_SERVER__ROCKSDB_DISABLE_WAL_FSYNC": "true",
        "RESTATE_LOG_FILTER": "warn",
    }
    return rig.processes.spawn(
        installed(program, *install, f"{RESTATE}@{RESTATE_VERSION}"),
        *("--listen-mode=tcp", "--bind-ip=127.0.0.1", f"--bind-port={free_port()}"),
        *("--advertised-host=127.0.0.1", f"--base-dir={rig.folder / 'restate'}"),
        env=settings,
    )


@asynccontextmanager
async def restate(rig):
    ingress, admin, port = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", free_port()
    server = start_restate(rig, ingress, admin)
    worker = rig.spawn("rivals.on_restate", port, rig.url)
    async with aiohttp.ClientSession(raise_for_status=True) as http:

        async def post(url, body):
            async with http.post(f"http://{url}", json=body) as response:
                return await response.json()

        async def is_taken(url, body):
            await asyncio.sleep(0.5)
            with suppress(aiohttp.ClientError):
                return await post(url, body)

        async def run():
            assert await post(f"{ingress}/bench/run", "rounds=1") == "Done."

        deployment = {"uri": f"http://127.0.0.1:{port}"}
        await eventually(partial(is_taken, f"{admin}/deployments", deployment), 120)
        await eventually(partial(is_taken, f"{ingress}/bench/run", "rounds=1"), 120)
        yield Contender(partial(keep_busy, run), [worker.pid])
    worker.kill()
    server.kill()


@asynccontextmanager
async def temporal(rig):
    from temporalio.client import Client

    port, program = free_port(), from_conda_forge("temporalio-cli", "temporal")
    address = f"127.0.0.1:{port}"
    options = "--headless", "--ip=127.0.0.1", f"--port={port}"
    server = rig.processes.spawn(program, "server", "start-dev", *options)
    await server.wait_for(str(port))
    worker = rig.spawn("rivals.on_temporal", address, env={"ENDPOINT": rig.url})
    await worker.wait_for("ready")
    client = await Client.connect(address)

    async def run():
        named = {"id": unique("run"), "task_queue": "bench"}
        assert await client.execute_workflow("Run", "rounds=1", **named) == "Done."

    yield Contender(partial(keep_busy, run), [worker.pid])
    worker.kill()
    server.kill()
