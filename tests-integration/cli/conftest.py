"""A user's shell, with no broker yet or with a support desk serving."""

import asyncio
import shutil
from pathlib import Path

import pytest

from harness.brokers.tansu import TansuBroker
from harness.ck import Shell
from harness.names import free_port
from harness.processes import Processes


@pytest.fixture
def shell(tmp_path):
    """Nothing listens at its address."""
    return Shell(tmp_path, f"127.0.0.1:{free_port()}")


@pytest.fixture(scope="session")
def desk(tmp_path_factory):
    """`ck run` serves desk.py, on a broker that has no other nodes."""
    folder = tmp_path_factory.mktemp("desk")
    shutil.copy(Path(__file__).with_name("desk.py"), folder)
    with TansuBroker(folder) as broker, Processes(folder) as processes:
        shell = Shell(folder, broker.address)
        worker = shell.spawn(processes, "run", "desk:nodes")
        asyncio.run(worker.wait_for("Serving"))
        shell.worker = worker
        yield shell
