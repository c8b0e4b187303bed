"""The tutorial's own files, with no key, give the output that it shows."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from harness import eventually
from harness.brokers.tansu import TansuBroker
from harness.ck import Shell
from harness.names import free_port

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


def save_files(shell):
    for source in re.findall(r"```python\n(# \S+\n.*?)```", PAGE, re.DOTALL):
        shell.write(source.split()[1], source)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


async def test_tutorial_needs_no_key(tmp_path, processes):
    with TansuBroker(tmp_path) as broker:
        shell = Shell(tmp_path, broker.address)
        save_files(shell)
        worker = shell.spawn(processes, "run", "desk.py:nodes", "refunds.py:nodes")
        await worker.wait_for("Serving")

        chats = re.findall(r"^you> (.*)\n((?:[^`].*\n)+)", PAGE, re.MULTILINE)
        assert len(chats) == 2
        done = shell.run("chat", "support", stdin="\n".join(typed for typed, _ in chats))
        assert done.stdout == "".join(shown for _, shown in chats)

        answers = shell.run("ask.py", program=[sys.executable]).stdout
        assert f"python ask.py\n```\n\n```text\n{answers}```" in PAGE


@pytest.fixture
def dev(tmp_path):
    shell = Shell(tmp_path, f"127.0.0.1:{free_port()}")
    save_files(shell)
    yield shell
    shell.run("dev", "down")


@pytest.mark.slow
async def test_refund_that_is_approved_while_its_worker_is_dead_is_paid(dev, processes):
    edit(dev.folder / "refunds.py", "# permission=", "permission=")
    for target in "desk.py:nodes", "refunds.py:nodes":
        dev.run("dev", "run", "-d", target)
    call = dev.spawn(processes, "call", "support", "My kettle, order A-1042, arrived broken.")
    [approval] = await eventually(lambda: dev.json("approvals"), 60)

    [worker] = [w for w in dev.json("dev", "status")["workers"] if "refunds" in w["nodes"]]
    os.kill(worker["pid"], signal.SIGKILL)
    dev.run("approvals", "allow", approval["id"])
    assert call.returncode is None
    dev.run("dev", "run", "-d", "refunds.py:nodes")

    assert await call.wait() == 0
    assert f"```text\n{call.output.splitlines()[-1]}\n```" in PAGE
    assert dev.run("dev", "logs").stdout.count("Paying $49.00") == 1


@pytest.mark.slow
async def test_broken_tool_is_found_and_its_run_is_resumed(dev):
    edit(dev.folder / "desk.py", "order['paid']", "order['price']")
    dev.run("dev", "run", "-d", "desk.py:nodes")

    failure, advice = dev.run("call", "support", "What is in A-1042?", status=1).stderr.splitlines()
    assert f"```text\n{failure}\nSee its steps with: ck trace " in PAGE
    trace = dev.run("trace", advice.split()[-1]).stdout
    assert 'lookup_order(order_id="A-1042") failed in' in trace
    assert f"{trace.splitlines()[-1]}\n```" in PAGE
    [place] = re.findall(r'desk.py", line .*', dev.run("dev", "logs", "lookup_order").stdout)
    assert place in PAGE

    dev.run("dev", "stop")
    edit(dev.folder / "desk.py", "order['price']", "order['paid']")
    dev.run("dev", "run", "-d", "desk.py:nodes")
    dev.run("runs", "resume", advice.split()[-1])
    await eventually(lambda: dev.json("runs", "list", "--status", "completed"), 60)
