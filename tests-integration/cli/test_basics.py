import re
import sys
from pathlib import Path

import pytest
import typer.main

import calfkit
from calfkit_cli.main import app
from harness.ck import CK

pytestmark = pytest.mark.xdist_group("cli")

MANUAL = Path(__file__).parents[2] / "docs/cli.md"


def commands(command, path):
    if not hasattr(command, "commands") or path == "ck":
        yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")


def test_manual_gives_every_command_with_exactly_its_flags():
    synopses = re.findall(r"^\| `(ck\b[^`]*)`", MANUAL.read_text(), re.MULTILINE)
    documented = {
        re.match(r"ck( [a-z]+)*", line)[0]: set(re.findall(r"(?<![\w-])--[a-z-]+", line))
        for line in synopses
    }
    found = dict(commands(typer.main.get_command(app), "ck"))
    flags = {
        path: {flag for param in command.params for flag in param.opts if flag.startswith("-")}
        for path, command in found.items()
    }
    long = {path: {flag for flag in own if flag[1] == "-"} for path, own in flags.items()}
    assert documented == {path: own - {"--host", "--namespace"} for path, own in long.items()}
    for flag in set().union(*flags.values()) - set().union(*documented.values()):
        assert f"`{flag}`" in MANUAL.read_text()


def test_version(shell):
    assert shell.run("--version").stdout == f"ck {calfkit.__version__}\n"


def test_help_loads_no_model_or_kafka_library(shell):
    done = shell.run("--help", program=[sys.executable, "-X", "importtime", CK])
    loaded = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in loaded and "demo" in done.stdout
    heavy = {"aiokafka", "anthropic", "faststream", "ktables", "mcp", "openai", "pydantic_ai"}
    assert not loaded & heavy


def test_full_disk_is_an_error_and_not_a_traceback(shell):
    if not Path("/dev/full").exists():
        pytest.skip("This system has no /dev/full.")
    line = shell.refuses("-c", f"'{CK}' topics --json > /dev/full", program=["sh"])
    assert "No space left" in line


def test_virtualenv_named_env_is_not_a_settings_file(shell):
    (shell.folder / ".env").mkdir()
    assert "calf.agents" in [row["topic"] for row in shell.json("topics")]


def test_client_variable_must_name_a_client(shell):
    shell.write("prod.py", "client = lambda: 7")
    assert "Name a Client" in shell.refuses("ls", env={"CALFKIT_CLIENT": "prod:client"}, status=2)
