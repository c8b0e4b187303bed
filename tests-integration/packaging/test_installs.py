"""Each way to install, followed by a real run. `$REPO` is the repository's URL."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from calfkit import Client, StatelessAgent, Tools, Worker, agent_tool
from calfkit.testing import ScriptedModel
from harness.brokers.tansu import TansuBroker
from harness.provider import Provider, call
from harness.web.operator import Operator, link_in

pytestmark = pytest.mark.timeout(1200)
PROGRAMS = Path(__file__).parent / "programs"
CONSOLE = Path(__file__).parents[2] / "packages/calfkit-server/src/calfkit_server/console/static"

# pip knows nothing of the workspace, so it is told where each of our packages is.
WHOLE = {
    "uv-clone": 'uv pip install ".[mesh,server]"',
    "pip-clone": "pip install . packages/calfkit-*",
    "uv-git": 'uv pip install "calfkit[mesh,server] @ git+$REPO"',
    "uv-project": 'uv add "calfkit[mesh,server] @ git+$REPO"',
    "pip-git": 'pip install "git+$REPO" '
    '"git+$REPO#subdirectory=packages/calfkit-"{core,client,worker,providers,mcp,mesh,server}',
    "uv-wheels": "uv pip install --no-config --find-links dist "
    '"$(echo dist/calfkit-*.whl)[mesh,server]"',
    "pip-wheels": 'pip install --find-links dist "$(echo dist/calfkit-*.whl)[mesh,server]"',
}
CLIENT = {
    "uv-git": 'uv pip install "calfkit-client @ git+$REPO#subdirectory=packages/calfkit-client"',
    "pip-clone": "pip install packages/calfkit-{core,client}",
    "uv-wheels": "uv pip install --no-config dist/calfkit_{core,client}-*.whl",
}
HEAVY = {"pydantic-ai-slim", "faststream", "openai", "anthropic", "mcp", "fastapi"}


@pytest.fixture
def install(environment, dist):
    def install(line):
        if line.startswith("uv add"):
            environment.shell("uv init --bare --name shop")
        environment.shell(line, in_clone="$REPO" not in line)
        return environment

    return install


@pytest.fixture
def provider():
    def script(request):
        return f"It is {request.results[-1]}." if request.results else call("add", a=2, b=3)

    with Provider(script) as provider:
        yield provider


@pytest.fixture
def mesh(tmp_path_factory):
    with TansuBroker(tmp_path_factory.mktemp("tansu")) as broker:
        yield {"CALFKIT_MESH_URL": broker.address}


async def output_of(process):
    assert await process.wait(timeout=300) == 0, process.output
    return process.output


async def check_console(http):
    """It goes by the checkout, since git and the build both leave out what `.gitignore` names."""
    assert "<title>Calfkit</title>" in (await http.get("/")).text
    served = ".js", ".mjs", ".css", ".svg", ".woff2"
    files = [path for path in CONSOLE.rglob("*") if path.suffix in served]
    assert files
    for path in files:
        reply = await http.get(f"/console/any/{path.relative_to(CONSOLE).as_posix()}")
        assert reply.content == path.read_bytes(), path


@pytest.mark.parametrize("way", WHOLE)
async def test_whole_install_runs_the_demos_and_an_agent(install, way, processes, provider, mesh):
    installed = install(WHOLE[way])
    assert not {"agent-client-protocol", "a2a-sdk"} & installed.distributions()
    shop = processes.spawn(installed.bin / "ck", "demo", "--console")
    await shop.wait_for("Ctrl-C", timeout=300)
    async with Operator(link_in(shop.output)) as operator:
        await check_console(operator)
        assert (await operator.read("runs"))["runs"]
    assert await shop.stop() == 0
    await output_of(processes.spawn(installed.bin / "ck", "demo"))
    program = processes.spawn(installed.python, PROGRAMS / "whole.py", env=provider.env | mesh)
    assert await output_of(program) == "It is 5.\n"


@pytest.mark.parametrize("way", CLIENT)
async def test_client_alone_is_small_and_calls_an_agent(install, way, processes, provider, mesh):
    installed = install(CLIENT[way])
    size = installed.size()
    print(f"calfkit-client by {way}: {size / 1e6:.1f} MB, {sorted(installed.distributions())}")
    assert size < 20e6
    assert not HEAVY & installed.distributions()

    @agent_tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    maths = StatelessAgent("maths", model_client=provider.client(), tools=[add])
    async with Client.connect(mesh["CALFKIT_MESH_URL"]) as client, Worker(client, [maths, add]):
        caller = processes.spawn(installed.python, PROGRAMS / "caller.py", env=mesh)
        assert await output_of(caller) == "It is 5.\nIt is 5.\n"
    assert "What is 2 + 3?" in provider.requests[-1].text
    assert "Again?" in provider.requests[-1].text


async def test_client_alone_reads_gzip_and_names_the_extra_for_the_other_codecs(
    install, processes, mesh
):
    installed = install(CLIENT["uv-wheels"])
    maths = StatelessAgent("maths", model_client=ScriptedModel(lambda request: "Five. " * 50))

    @asynccontextmanager
    async def calling(codec):
        client = Client.connect(mesh["CALFKIT_MESH_URL"], compression_type=codec)
        async with client, Worker(client, [maths]):
            yield processes.spawn(installed.python, PROGRAMS / "caller.py", env=mesh)

    async with calling("gzip") as caller:
        assert (await output_of(caller)).count("Five.") == 100
    async with calling("zstd") as caller:
        assert await caller.wait(timeout=120) == 1
        assert "Install 'calfkit-client[codecs]'" in caller.output.splitlines()[-1]
    install('uv pip install --no-config "$(echo dist/calfkit_client-*.whl)[codecs]"')
    async with calling("zstd") as caller:
        assert (await output_of(caller)).count("Five.") == 100


async def test_name_whose_package_is_absent_says_what_to_install(install, processes):
    python = install(CLIENT["uv-wheels"]).python
    for statement, missing in {
        "from calfkit import Worker": "calfkit-worker",
        "from calfkit.testing import MemoryMesh": "calfkit-worker",
        "from calfkit import OpenAIModelClient": "calfkit-providers",
        "from calfkit.server import create_app": "calfkit[server]",
        "from calfkit.mcp import MCPToolboxNode": "calfkit-mcp",
        "import calfkit; calfkit.Client.connect(compression_type='lz4')": "calfkit-client[codecs]",
    }.items():
        program = processes.spawn(python, "-c", statement)
        assert await program.wait() == 1
        assert f"Install {missing!r}" in program.output.splitlines()[-1]


async def test_server_alone_needs_no_worker(install, processes, mesh):
    installed = install("uv pip install --no-config dist/calfkit_{core,client,server}-*.whl")
    assert not (HEAVY - {"mcp", "fastapi"}) & installed.distributions()
    assert "cramjam" in installed.distributions()
    program = processes.spawn(installed.python, PROGRAMS / "web.py", env=mesh)
    await program.wait_for("Console: ")
    async with Operator(link_in(program.output), "any") as operator:
        await check_console(operator)
        assert (await operator.read("mesh"))["nodes"] == []


async def test_worker_alone_serves_a_tool(install, processes, provider, mesh):
    installed = install("pip install dist/calfkit_{core,client,worker}-*.whl")
    assert not {"openai", "anthropic", "mcp"} & installed.distributions()
    assert "cramjam" in installed.distributions()
    await processes.spawn(installed.python, PROGRAMS / "tool_host.py", env=mesh).wait_for("ready")
    maths = StatelessAgent("maths", model_client=provider.client(), tools=[Tools("add")])
    async with Client.connect(mesh["CALFKIT_MESH_URL"]) as client, Worker(client, [maths]):
        result = await client.agent("maths").execute("What is 2 + 3?", timeout=120)
    assert result.output == f"It is 5, by {installed.python}."


@pytest.mark.parametrize(
    "checker", ["mypy --strict --python-executable", "pyright --warnings --pythonpath"]
)
def test_users_program_type_checks_against_the_wheels(install, checker):
    installed = install("uv pip install --no-config dist/*.whl")
    shutil.copy(PROGRAMS / "typed.py", installed.folder)
    installed.shell(f"{checker} {installed.python} typed.py")
