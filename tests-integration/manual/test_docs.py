"""The README and the manual: their programs run, their commands exist and their links hold."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from calfkit import FaultTypes, exceptions
from calfkit_cli.main import app
from harness.brokers.tansu import TansuBroker
from harness.provider import Provider

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

# One module for all of a page's blocks, each at its own line numbers, with `await` allowed.
# Each check must be reached, or one in an `except` that nothing enters would pass.
RUNNER = """
import ast, asyncio, inspect, re, sys, types

unreached = set()

def watch(node):
    if isinstance(node, ast.Assert):
        unreached.add(node.lineno)
        mark = ast.parse("\\n" * (node.lineno - 1) + f"_reach({node.lineno})", mode="eval").body
        node.test = ast.copy_location(ast.BoolOp(ast.Or(), [mark, node.test]), node.test)
    elif not getattr(node, "name", None) or not node.name.startswith("test_"):
        for child in ast.iter_child_nodes(node):
            watch(child)
    return node

async def main(page, *blocks):
    module = sys.modules["page"] = types.ModuleType("page")
    module._reach = unreached.discard
    for block in blocks:
        if file := re.match(r"\\s*# (\\w+)\\.py\\n", block):
            sys.modules.setdefault(file[1], module)
        code = compile(watch(ast.parse(block)), page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, vars(module))):
            await result
    assert not unreached, f"{page} never reaches the checks on lines {sorted(unreached)}."

asyncio.run(main(*sys.argv[1:]))
"""


def blocks(page, language):
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, found.start(2)) + found[2]
        for found in FENCE.finditer(text)
        if found[1] == language
    ]


def pages_with(language):
    return [pytest.param(page, id=page.stem) for page in PAGES if blocks(page, language)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", page.read_text()))
    return [target for target in targets if "://" not in target]


@pytest.mark.parametrize("page", pages_with("python"))
async def test_python_runs(page, processes, tmp_path):
    with TansuBroker(tmp_path) as broker, Provider(lambda request: "Hello.") as provider:
        env = provider.env | {"CALFKIT_MESH_URL": broker.address, "OLLAMA_BASE_URL": provider.url}
        command = sys.executable, "-c", RUNNER, page, *blocks(page, "python")
        assert await processes.spawn(*command, env=env).wait() == 0


def test_check_that_is_never_reached_fails_its_page():
    block = "try:\n    pass\nexcept ValueError as error:\n    assert str(error)\nassert True"
    command = sys.executable, "-c", RUNNER, "page.md", block
    done = subprocess.run(command, capture_output=True, text=True)
    assert "never reaches the checks on lines [4]" in done.stderr


def check_ck(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
    assert {word.partition("=")[0] for word in words if word.startswith("-")} <= flags


def check_nox(words):
    if words[:1] == ["-s"]:
        session = re.sub(r"-3\.\d+$", "", words[1])
        assert f"def {session}(session" in (ROOT / "noxfile.py").read_text()


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_exist(page):
    for block in blocks(page, "sh"):
        subprocess.run(["sh", "-n"], input=block, text=True, check=True)
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line.partition(" | ")[0], comments=True)
            for program, check in ("ck", check_ck), ("nox", check_nox):
                if program in words:
                    check(words[words.index(program) + 1 :])
            for word in words:
                if word.startswith((".ci/", "docs/", "tests-integration/")):
                    assert (ROOT / word.partition(":")[0]).exists()


@pytest.mark.parametrize(("language", "load"), [("json", json.loads), ("yaml", yaml.safe_load)])
def test_settings_and_replies_parse(language, load):
    found = [load(block) for page in PAGES for block in blocks(page, language)]
    assert found and all(isinstance(each, dict) for each in found)


def test_every_block_is_code_that_is_checked_or_else_a_picture():
    languages = {found[1] for page in PAGES for found in FENCE.finditer(page.read_text())}
    assert languages <= {"python", "sh", "text", "json", "js", "mermaid", "dockerfile", "yaml"}
    # cli/test_probes.py runs this one.
    assert [page.stem for page in PAGES for _ in blocks(page, "dockerfile")] == ["deployment"]
    # The server's test_agui_client.py runs these.
    assert {page.stem for page in PAGES if blocks(page, "js")} == {"server-agui"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_hold(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.name for page in index.parent.glob("*.md")} <= {index.name, *links(index)}


def test_every_fault_code_and_exception_is_explained():
    page = (ROOT / "docs/faults.md").read_text()
    codes = {name for name in vars(FaultTypes) if name.isupper()}
    errors = set(exceptions.__all__)
    assert len(codes) > 20 and len(errors) > 10
    assert codes | errors <= set(re.findall(r"\w+", page))
