"""A copy of the source, its distributions, and empty environments to install them into."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.isolation import AMBIENT
from harness.on_request import unless_named

ROOT = Path(__file__).parents[2]

pytest_ignore_collect = unless_named(__file__)


def run(*command, cwd, **variables):
    """Run a tool with the user's registry settings, and without the project's environment."""
    own = ("PYTHONPATH", "VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT")
    env = {name: value for name, value in AMBIENT.items() if name not in own}
    env |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository of the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in ["init"], ["add", "."], [*author, "commit", "--message=Snapshot"]:
        run("git", *arguments, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="session")
def dist(source):
    """Every sdist, and the wheel that uv builds from it."""
    run("uv", "build", "--all-packages", cwd=source)
    return source / "dist"


class Environment:
    """A virtual environment in a project folder of its own."""

    def __init__(self, folder, source):
        self.folder, self._source = folder, source
        self.bin = folder / ".venv" / "bin"
        self.python = self.bin / "python"
        run(sys.executable, "-m", "venv", ".venv", cwd=folder)
        [self._packages] = folder.glob(".venv/lib/python*/site-packages")
        self._empty_size = _size(self._packages)

    def shell(self, line, *, in_clone=False):
        """Run a line as a user would type it, with the environment active."""
        return run(
            *("bash", "-euc", line),
            cwd=self._source if in_clone else self.folder,
            PATH=f"{self.bin}{os.pathsep}{AMBIENT['PATH']}",
            VIRTUAL_ENV=self.bin.parent,
            REPO=self._source.as_uri(),
        )

    def distributions(self):
        folders = self._packages.glob("*.dist-info")
        return {f.name.split("-")[0].lower().replace("_", "-") for f in folders}

    def size(self):
        """The bytes that installs have added, with any bytecode."""
        return _size(self._packages) - self._empty_size


def _size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def environment(source, tmp_path):
    yield Environment(tmp_path, source)
    shutil.rmtree(tmp_path)
