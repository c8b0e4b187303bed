import re
import signal
from functools import partial

import psutil
import pytest

from calfkit_cli.processes import ProcessIdentity
from harness import eventually
from harness.ck import Terminal
from harness.provider import BAD_KEY, Provider, by_turn, call
from harness.web.operator import Operator, link_in

pytestmark = pytest.mark.xdist_group("cli")


def pids_in(output):
    return [int(pid) for pid in re.findall(r"process (\d+)", output)]


def all_gone(pids):
    return not any(psutil.pid_exists(pid) and ProcessIdentity.of(pid).is_running() for pid in pids)


def test_run_finishes_on_a_new_process_after_its_agent_is_killed(shell):
    shell.write(".env", "not a setting, and the demo reads none\n")
    shell.write("random.py", "raise SystemExit('the folder shadowed the standard library')")
    done = shell.run("demo")
    broker, agent, tools, heir = pids = pids_in(done.stdout)
    story = [
        "The model is scripted",
        'calls lookup_order(order_id="A-1042")',
        "calls issue_refund(",
        f"kill -9 {agent}",
        f"process {heir}",
        "I have refunded $49.00",
        "lookup_order ran once, issue_refund ran once",
    ]
    assert re.search(".*".join(map(re.escape, story)), done.stdout, re.DOTALL)
    assert len({broker, agent, tools, heir}) == 4
    assert done.stderr == "" and "\x1b" not in done.stdout
    assert all_gone(pids)


async def test_ctrl_c_in_mid_run_leaves_nothing_behind(shell):
    with Terminal(shell, "demo") as terminal:
        await terminal.expect("reads the run back")
        terminal.type("\x03")
        assert await terminal.wait() == 130
        assert "Traceback" not in terminal.text
        assert len(pids := pids_in(terminal.text)) == 4 and all_gone(pids)


async def test_killed_demo_leaves_nothing_behind(shell, processes):
    demo = shell.spawn(processes, "demo")
    await demo.wait_for("process", count=3)
    started = [ProcessIdentity.of(p) for p in pids_in(demo.output)]
    demo.signal(signal.SIGKILL)
    await eventually(lambda: not any(process.is_running() for process in started))


@pytest.mark.slow
def test_real_model_is_asked_the_prompt_and_is_not_asked_twice(shell):
    with Provider(by_turn([call("lookup_order", order_id="B-7"), "It is a kettle."])) as provider:
        shell.write(".env", "\n".join(f"{name}={value}" for name, value in provider.env.items()))
        done = shell.run("demo", "--model", " OpenAI:gpt-test", "What is in B-7?")
    assert "scripted" not in done.stdout
    assert re.search("kill -9.*It is a kettle.*lookup_order ran once", done.stdout, re.DOTALL)
    assert len(provider.requests) == 2


def test_refused_key_ends_the_demo_in_one_line(shell):
    with Provider([BAD_KEY]) as provider:
        done = shell.run("demo", "--model", "openai:gpt-test", env=provider.env, status=1)
    [line] = done.stderr.splitlines()
    assert "401" in line and provider.env["OPENAI_API_KEY"] not in line
    assert all_gone(pids_in(done.stdout))


def test_worker_that_cannot_start_says_why(shell):
    env = {"OPENAI_BASE_URL": f"ftp://{shell.address}"}
    done = shell.run("demo", "--model", "openai:gpt-test", env=env, status=1)
    [line] = done.stderr.splitlines()
    assert line.startswith("ck: The agent worker stopped.") and "http" in line


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["Hello"], "Add --model"),
        (["--model", "gpt-5"], "openai:NAME"),
        (["--console", "Hello"], "Leave out"),
    ],
)
def test_prompt_needs_a_model_that_the_demo_knows(shell, args, advice):
    assert advice in shell.refuses("demo", *args, status=2)


async def test_the_shop_has_something_for_every_view_and_ctrl_c_leaves_nothing_behind(shell):
    with Terminal(shell, "demo", "--console") as terminal:
        await terminal.expect("Console: ", "Ctrl-C")
        [broker] = pids_in(terminal.text)
        family = psutil.Process(broker).parent().children(recursive=True)
        async with Operator(link_in(terminal.text)) as operator:
            await look_around(operator)
            failed = await operator.read("resumable")
            assert (failed["count"], failed["not_resumable"]) == (2, 1)
            for run in (await operator.do("resumable", runs=failed["runs"]))["resumed"]:
                await eventually(partial(has_completed, operator, run))
            asked = await operator.do("agents/desk/runs", prompt="Hi", conversation="c", wait=True)
            assert "|---|" in asked["output"]
        terminal.type("\x03")
        assert await terminal.wait() == 0
        assert "Traceback" not in terminal.text and "are stopped" in terminal.text
    await eventually(lambda: all_gone([process.pid for process in family]))


async def look_around(operator):
    async def has_ticked():
        return (await operator.read("runs", agent="payment-watch"))["runs"]

    async def has_dead_letters():
        return (await operator.read("deadletters"))["total"] == 2

    await eventually(has_dead_letters)
    runs = (await operator.read("runs"))["runs"]
    assert {run["status"] for run in runs} >= {"completed", "failed", "waiting"}
    steps = str([await operator.read(f"runs/{run['id']}/timeline") for run in runs])
    for kind in "consult", "handoff", "retry", "approval", "sleep":
        assert f"'kind': '{kind}'" in steps
    assert len((await operator.read("approvals"))["approvals"]) == 2
    nodes = (await operator.read("mesh"))["nodes"]
    assert [(n["name"], n["lag"]) for n in nodes if not n["replicas"]] == [("warehouse", 1)]
    await eventually(has_ticked, 60)


async def has_completed(operator, run):
    return (await operator.read(f"runs/{run}"))["status"] == "completed"
