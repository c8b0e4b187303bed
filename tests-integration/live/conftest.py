"""Other people's programs, installed into the cache on first use. Nothing else is ever run."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.isolation import AMBIENT, CACHE
from harness.provider import Provider

HERE = Path(__file__).parent
PROGRAMS = CACHE / "live"


def pytest_ignore_collect(config):
    # These download a few gigabytes, so they run only when they are named.
    named = (Path(argument.partition("::")[0]).resolve() for argument in config.args)
    return None if any(path.is_relative_to(HERE) for path in named) else True


class Installer:
    """Each method returns the folder that holds what it was asked for."""

    def conda(self, package):
        create = ["micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"]
        return self._once(package, lambda folder: [*create, "--prefix", folder, package]) / "bin"

    def node(self):
        return self.conda("nodejs=22")

    def npm(self, package):
        install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", package]
        path = f"{self.node()}{os.pathsep}{AMBIENT['PATH']}"
        folder = self._once(package, lambda folder: [*install, "--prefix", folder], PATH=path)
        return folder / "node_modules" / ".bin"

    def model(self, name):
        download = ["uvx", "--from", "huggingface_hub", "hf", "download", name]
        download += ["--include", "*.json", "--include", "model.safetensors", "--local-dir"]
        return self._once(
            name, lambda folder: [*download, folder], HF_HUB_DISABLE_IMPLICIT_TOKEN="1"
        )

    def _once(self, name, command_for, **variables):
        folder = PROGRAMS / "".join(c if c.isalnum() else "-" for c in name).strip("-")
        done = folder.with_suffix(".done")
        if not done.exists():
            command, env = command_for(folder), AMBIENT | variables
            if not shutil.which(command[0], path=env["PATH"]):
                pytest.fail(f"The live tests need `{command[0]}` to install {name}.")
            shutil.rmtree(folder, ignore_errors=True)
            PROGRAMS.mkdir(parents=True, exist_ok=True)
            subprocess.run(command, cwd=PROGRAMS, env=env, check=True)
            done.touch()
        return folder


@pytest.fixture(scope="session")
def install():
    return Installer()


@pytest.fixture(scope="session")
def offline():
    """Variables that send a program's calls to the outside to a proxy that serves none."""
    with Provider() as dead_end:
        proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], dead_end.url)
        proxies["NO_PROXY"] = "127.0.0.1,localhost"
        yield proxies | {name.lower(): value for name, value in proxies.items()}
