import os
import signal

import pytest

from calfkit import Client
from calfkit_client.client import connection_of
from harness import eventually, unique
from harness.ck import Shell

pytestmark = pytest.mark.xdist_group("cli")

NODES = """
from calfkit import NodeDef

class Constant(NodeDef):
    async def run(self, ctx):
        return {answer}

node = Constant(node_id={name!r}, subscribe_topics="{name}.public")
nodes, nothing, mixed = [node], [], [node, "text"]
"""


@pytest.fixture
def project(tmp_path, tansu_broker):
    return Shell(tmp_path, tansu_broker.address)


async def ask(shell, name):
    async with Client.connect(shell.address) as client:
        return (await client.agent(name).execute("Hello", timeout=60)).output


async def test_nodes_are_served_with_the_flags_given_until_sigterm(project, processes):
    name, group = unique("node"), unique("group")
    project.write("src/words.py", "import os; WORD = os.environ['WORD']")
    project.write("src/app.py", "import words" + NODES.format(name=name, answer="words.WORD"))
    project.write("prod.env", "WORD=from-the-file")
    flags = "--app-dir", "src", "--env-file", "prod.env", "--group-id", group, "--provision"
    worker = project.spawn(processes, "run", "app:nodes", "app.py:node", *flags)
    await worker.wait_for(f"Serving {name} on {project.address}.")
    assert await ask(project, name) == "from-the-file"
    assert [n["group"] for n in project.json("ls") if n["name"] == name] == [group]
    assert await worker.stop() == 0
    assert len(worker.output.splitlines()) == 1


async def test_reload_serves_each_edit_and_outlasts_a_broken_one(project, processes):
    name = unique("node")
    source = "import os" + NODES.format(name=name, answer="'one ' + os.environ['WORD']")
    project.write(".env", "WORD=a")
    app = project.write("my-app.py", source)
    env = {"PYTHONDONTWRITEBYTECODE": ""}
    worker = project.spawn(processes, "run", "my-app.py:node", "--reload", env=env)
    await worker.wait_for("Serving")

    # The same size and time, under which Python would trust the old bytecode.
    written = app.stat()
    app.write_text(source.replace("one", "two"))
    os.utime(app, ns=(written.st_atime_ns, written.st_mtime_ns))
    project.write(".env", "WORD=b")
    await worker.wait_for("Serving", count=2)
    assert await ask(project, name) == "two b"

    app.write_text("def (")
    await worker.wait_for("after the next edit")
    assert "my-app.py, line 1: SyntaxError" in worker.output
    served = worker.output.count("Serving")
    app.write_text(source)
    await worker.wait_for("Serving", count=served + 1)

    worker.signal(signal.SIGINT)
    assert await worker.wait() == 0
    assert "Traceback" not in worker.output
    async with Client.connect(project.address) as client:
        await eventually(lambda: connection_of(client).directory.offline_hint(name))


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["app"], "needs a colon and a name after it. Try app:node, app:nodes."),
        (["app.py:nod"], "has no 'nod'. Try app.py:node, app.py:nodes."),
        (["ap:node"], "no module 'ap'"),
        (["ap:node", "--reload"], "no module 'ap'"),
        (["missing/app.py:node"], "no file"),
        (["app:mixed"], "holds a str, not a node"),
        (["app:nothing"], "empty list"),
        (["needy:node"], "needy.py, line 2: ModuleNotFoundError: No module named 'absent'"),
        (["app:node", "--app-dir", "nowhere"], "Check --app-dir"),
        (["app:node", "--env-file", "nowhere"], "Cannot read nowhere"),
    ],
)
def test_bad_target_exits_2_with_a_hint(shell, args, hint):
    shell.write("app.py", NODES.format(name="node", answer=1))
    shell.write("needy.py", "import os\nimport absent")
    assert hint in shell.refuses("run", *args, status=2)


def test_failing_hook_is_one_line_that_names_its_place(shell):
    hook = "@node.on_startup\ndef load(ctx):\n    open('prices.csv')\n"
    shell.write("app.py", NODES.format(name="node", answer=1) + hook)
    assert "app.py, line 12: FileNotFoundError" in shell.refuses("run", "app:node")
