"""The harness keeps the promises that other tests lean on."""

import os
import signal
import sys
from pathlib import Path

import pytest

from calfkit_cli.processes import ProcessIdentity
from harness import eventually
from harness.isolation import AMBIENT
from harness.processes import Processes

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SECRETS = ["OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "https_proxy", "CALFKIT_MESH_URL"]


def test_environment_is_clean(home):
    assert not os.environ.keys() & SECRETS
    assert Path.home() == home != Path(AMBIENT["HOME"])


async def test_ambient_keys_and_proxies_do_not_reach_a_test(processes):
    test = f"{__file__}::test_environment_is_clean"
    run = processes.spawn(*PYTEST, test, env=dict.fromkeys(SECRETS, "ambient"))
    assert await run.wait() == 0


@pytest.mark.parametrize(("ci", "outcome"), [("", "1 skipped"), ("true", "1 error")])
async def test_kafka_without_java_is_skipped_aloud_but_fails_in_ci(processes, home, ci, outcome):
    test = Path(__file__).parents[1] / "brokers" / "test_transport.py"
    only = f"{test}::test_append_returns_the_offset_of_each_record"
    run = processes.spawn(*PYTEST, only, "--broker=kafka", env={"PATH": str(home), "CI": ci})
    await run.wait()
    assert outcome in run.output
    assert "NOT TESTED" in run.output


async def test_script_that_dies_before_it_is_ready_fails_with_its_output(processes):
    with pytest.raises(AssertionError, match="no such model"):
        await processes.start("raise SystemExit('no such model')")


async def test_paused_script_and_its_children_are_cleaned_up(tmp_path):
    script = """
        import subprocess
        child = subprocess.Popen(["sleep", "600"])
        print(child.pid, "ready")
        child.wait()
    """
    with Processes(tmp_path) as processes:
        parent = await processes.start(script)
        child = ProcessIdentity.of(int(parent.output.split()[0]))
        parent.signal(signal.SIGSTOP)
    assert parent.returncode == -signal.SIGKILL
    await eventually(lambda: not child.is_running())
