"""`ck run --health-port`, and the container and the manifest in the manual that use it."""

import json
import re
import signal
import socket
import sys
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
import yaml

from calfkit import Client
from harness import eventually, unique
from harness.ck import Shell
from harness.names import free_port

pytestmark = pytest.mark.xdist_group("tansu")

PAGE = Path(__file__).parents[2] / "docs/deployment.md"

SHOP = """
import asyncio, time
from pathlib import Path
from calfkit import NodeDef

class Blocker(NodeDef):
    async def run(self, ctx):
        while not Path("unblock").exists():
            time.sleep(0.02)
        return "Done."

node = Blocker(node_id={name!r}, subscribe_topics="{name}.public")
nodes = [node]

async def until(name):
    print("waiting to", name, flush=True)
    while not Path(name).exists():
        await asyncio.sleep(0.02)

node.on_startup(lambda ctx: until("start"))
node.on_shutdown(lambda ctx: until("stop"))
"""


def ask(port, path, method="GET"):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")
    finally:
        connection.close()


def statuses(port):
    return ask(port, "/live")[0], ask(port, "/ready")[0]


def addresses_of(worker):
    sockets = psutil.Process(worker.pid).net_connections("tcp")
    return [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


@pytest.fixture
def shop(tmp_path, tansu_broker):
    shell = Shell(tmp_path, tansu_broker.address)
    shell.node = unique("blocker")
    shell.write("shop.py", SHOP.format(name=shell.node))
    return shell


async def test_probes_follow_a_start_a_blocked_loop_and_a_stop(shop, processes):
    port = free_port()
    flags = "--health-port", port, "--health-host", "127.0.0.1"
    worker = shop.spawn(processes, "run", "shop:nodes", *flags)
    await worker.wait_for("waiting to start")
    assert addresses_of(worker) == ["127.0.0.1"]
    assert statuses(port) == (200, 503)
    shop.write("start", "")
    await worker.wait_for("Serving")

    with socket.create_connection(("127.0.0.1", port)):  # A silent caller holds up no other.
        assert ask(port, "/ready/?from=balancer") == (
            200,
            {"live": True, "ready": True, "problems": []},
        )
    assert ask(port, "/live", "HEAD") == (200, None)
    assert ask(port, "/healthz")[0] == 404

    async with Client.connect(shop.address) as client:
        handle = await client.agent(shop.node).start("Block.")
        await eventually(lambda: statuses(port) == (503, 503), 60)
        problem = ask(port, "/live")[1]["problems"][0]
        assert shop.node in problem and "blocked" in problem
        shop.write("unblock", "")
        assert (await handle.result(timeout=60)).output == "Done."
    await eventually(lambda: statuses(port) == (200, 200), 60)

    worker.signal(signal.SIGTERM)
    await eventually(lambda: statuses(port) == (200, 503), 60)
    shop.write("stop", "")
    assert await worker.wait() == 0
    assert "GET /" not in worker.output


def test_port_that_is_taken_stops_the_worker_before_it_serves(shop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--health-port", taken.getsockname()[1], "--health-host", "127.0.0.1"
        assert "Choose another --health-port" in shop.refuses("run", "shop:nodes", *flags)


async def test_manuals_container_passes_the_probes_of_its_manifest(shop, processes):
    """With no container engine, the image's commands run here, with the manifest's settings."""
    port, dockerfile = free_port(), example("dockerfile")
    check, command = map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    pod = yaml.safe_load(example("yaml"))["spec"]["template"]["spec"]
    [container] = pod["containers"]
    ports = {each["name"]: str(each["containerPort"]) for each in container["ports"]}
    assert command[command.index("--health-port") + 1] == ports["health"]
    check, command = (
        [word.replace(ports["health"], str(port)) for word in words] for words in (check, command)
    )
    env = {each["name"]: each.get("value", "secret") for each in container["env"]}
    env["CALFKIT_MESH_URL"] = shop.address

    def passes(probe):
        request = container[probe]["httpGet"]
        assert request["port"] == "health"
        return ask(port, request["path"])[0] == 200

    assert command[0] == "ck"
    worker = shop.spawn(processes, *command[1:], env=env)
    await worker.wait_for("waiting to start")
    assert addresses_of(worker) in (["::"], ["0.0.0.0"])  # The kubelet asks at the pod's address.
    assert passes("livenessProbe") and not passes("startupProbe") and not passes("readinessProbe")
    shop.write("start", "")
    await worker.wait_for("Serving")
    assert passes("livenessProbe") and passes("startupProbe") and passes("readinessProbe")
    await shop.ck(*check[1:], program=[sys.executable])

    shop.write("stop", "")
    assert await worker.stop() == 0
    await shop.ck(*check[1:], program=[sys.executable], status=1)
