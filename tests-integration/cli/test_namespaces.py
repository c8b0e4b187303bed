"""`--namespace`: one broker, the same node names, and no command that reaches the wrong mesh."""

import shlex

import pytest

from harness import unique
from harness.ck import Shell

pytestmark = pytest.mark.xdist_group("tansu")

APP = """
from pathlib import Path
from calfkit import Client, NodeDef

class Where(NodeDef):
    async def run(self, ctx):
        if Path("broken").exists():
            raise OSError("It is broken.")
        return Client.connect().inbox_topic.partition("calf.")[0] or "none"

node = Where(node_id={name!r}, subscribe_topics="{name}.public")
client = Client.connect(namespace="fixed")
"""


@pytest.fixture
def project(tmp_path, tansu_broker):
    shell = Shell(tmp_path, tansu_broker.address)
    shell.node = unique("where")
    shell.write("app.py", APP.format(name=shell.node))
    return shell


@pytest.mark.slow
def test_flag_reaches_workers_their_own_clients_and_the_commands_that_are_printed(project):
    name, staging = project.node, unique("staging")
    try:
        assert staging in project.run("--namespace", staging, "dev", "run", "-d", "app:node").stdout
        project.run("dev", "run", "-d", "app:node")
        assert project.run("call", name, "Where?", "--namespace", staging).stdout == f"{staging}.\n"
        assert project.run("call", name, "Where?").stdout == "none\n"
        [node] = project.json("ls", env={"CALFKIT_NAMESPACE": staging})
        assert (node["replicas"], node["group"]) == (1, f"{staging}.calf.{name}")

        project.write("broken", "")
        advice = project.run("--namespace", staging, "call", name, "Where?", status=1).stderr
        trace = shlex.split(advice.partition("See its steps with: ck ")[2])
        assert project.json(*trace)["outcome"] == "failed"
        assert "has nothing of run" in project.refuses(*trace[:2])

        stopped = project.run("dev", "stop")
        assert stopped.stdout == "Stopped app:node.\n"
        assert f"ck dev status --namespace {staging}" in stopped.stderr
        assert len(project.json("dev", "status", "--namespace", staging)["workers"]) == 1
    finally:
        down = project.run("dev", "down")
    assert down.stdout.startswith("Stopped app:node.\n")


@pytest.mark.parametrize(
    ("flags", "env", "prefix"),
    [
        ([], {}, "filed."),
        (["--namespace", ""], {"CALFKIT_NAMESPACE": "set"}, ""),
        ([], {"CALFKIT_CLIENT": "app:client", "CALFKIT_NAMESPACE": "set"}, "fixed."),
        (["--namespace= Typed "], {"CALFKIT_CLIENT": "app:client"}, "typed."),
    ],
)
def test_flag_wins_over_the_named_client_and_that_over_the_variable(project, flags, env, prefix):
    project.write(".env", "CALFKIT_NAMESPACE=filed")
    topics = {row["topic"] for row in project.json("topics", "app:node", *flags, env=env)}
    own = {f"{prefix}agent.{project.node}.private.input", f"{prefix}calf.ck.inbox"}
    assert own | {f"{project.node}.public"} <= topics


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["ls", "--namespace", "eu.staging"], "(--namespace) is not a valid namespace"),
        (["--namespace", "a", "ls", "--namespace", "b"], "given twice, as 'a' and 'b'"),
        (["--host", "127.0.0.1:1", "demo"], "Leave --host out"),
    ],
)
def test_flags_that_could_reach_another_mesh_are_refused(shell, args, hint):
    assert hint in shell.run(*args, status=2).stderr
