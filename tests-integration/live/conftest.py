"""Other people's programs, installed into temporary folders. Nothing else is ever run."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.isolation import AMBIENT
from harness.on_request import unless_named
from harness.provider import Provider

pytest_ignore_collect = unless_named(__file__)


class Installer:
    """Each method returns the folder that holds what it was asked for."""

    def __init__(self, root):
        self._root = root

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
        folder = self._root / "".join(c if c.isalnum() else "-" for c in name).strip("-")
        if not folder.exists():
            command, env = command_for(folder), AMBIENT | variables
            if not shutil.which(command[0], path=env["PATH"]):
                pytest.fail(f"The live tests need `{command[0]}` to install {name}.")
            subprocess.run(command, cwd=self._root, env=env, check=True)
        return folder


@pytest.fixture(scope="session")
def install():
    # pytest would keep its own temporary folders, and these hold gigabytes.
    with tempfile.TemporaryDirectory(prefix="calfkit-live-") as root:
        yield Installer(Path(root))


@pytest.fixture(scope="session")
def offline():
    """Variables that send a program's calls to the outside to a proxy that serves none."""
    with Provider() as dead_end:
        proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], dead_end.url)
        proxies["NO_PROXY"] = "127.0.0.1,localhost"
        yield proxies | {name.lower(): value for name, value in proxies.items()}
