"""The README's commands, as they are written."""

import re
from pathlib import Path

import pytest

from harness.names import free_port
from harness.provider import Provider

pytestmark = pytest.mark.timeout(1200)
README = (Path(__file__).parents[2] / "README.md").read_text()


def block(start):
    return re.search(rf"```\w+\n({re.escape(start)}.*?)```", README, re.DOTALL)[1]


@pytest.mark.parametrize(
    ("flags", "ending"), [("", "The run survived."), (" --console", "Console:")]
)
async def test_demo_installs_no_development_tool(environment, processes, flags, ending):
    [options] = re.findall(rf"^(\.ci/uv run .*) ck demo{flags}$", README, re.MULTILINE)
    # The installer needs the user's settings, and the demo must not see them.
    environment.shell(f"UV_PROJECT_ENVIRONMENT=$VIRTUAL_ENV {options} true", in_clone=True)
    assert not {"pytest", "mypy", "ruff", "nox", "playwright"} & environment.distributions()
    demo = processes.spawn(environment.bin / "ck", "demo", *flags.split())
    await demo.wait_for(ending, timeout=300)
    assert await (demo.stop() if flags else demo.wait()) == 0


async def test_agent_is_served_after_uv_add(environment, processes):
    adding, activating = block("uv add").splitlines()
    environment.shell(f"uv init --bare --name shop\n{adding}")
    (environment.folder / "shop.py").write_text(block("# shop.py"))
    # The test's own `ck` must not stand in for the one that was installed.
    settings = {"PATH": "/usr/bin:/bin", "CALFKIT_MESH_URL": f"127.0.0.1:{free_port()}"}
    script = f"{activating}\ntrap 'ck dev down' EXIT\necho Hello | {{\n{block('ck dev run')}}}"
    with Provider(lambda request: "How can I help?") as provider:
        env = provider.env | settings
        shell = processes.spawn("bash", "-ec", script, env=env, cwd=environment.folder)
        assert await shell.wait(300) == 0
    assert "support> How can I help?" in shell.output
