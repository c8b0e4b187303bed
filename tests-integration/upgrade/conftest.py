"""The earlier release, installed from this repository's history, and a mesh that both can serve."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.isolation import AMBIENT
from harness.on_request import unless_named
from upgrade.mesh import Mesh

ROOT = Path(__file__).parents[2]
EARLIER = AMBIENT.get("CALFKIT_TEST_UPGRADE_FROM", "").strip() or "bc270f9"
PACKAGES = ("calfkit-core", "calfkit-client", "calfkit-worker")

pytest_ignore_collect = unless_named(__file__)


def run(*command, cwd, advice=""):
    done = subprocess.run(command, cwd=cwd, env=AMBIENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stderr[-4000:]}{advice}"


@pytest.fixture(scope="session")
def earlier_python(tmp_path_factory):
    """The interpreter of an environment that has the earlier release, and none of this code."""
    folder = tmp_path_factory.mktemp("earlier")
    archive, python = folder / "source.tar", folder / "venv/bin/python"
    advice = "A shallow clone lacks the commit. Fetch it with: git fetch --unshallow"
    run("git", "archive", f"--output={archive}", EARLIER, cwd=ROOT, advice=advice)
    run("tar", "-xf", archive, cwd=folder)
    uv = AMBIENT.get("UV") or shutil.which("uv") or ROOT / ".ci/uv"
    run(uv, "venv", f"--python={sys.executable}", "venv", cwd=folder)
    # Each is given by its path, since a registry's packages of these names are another project's.
    # In that folder, uv keeps to the date that pinned the release's dependencies.
    paths = [f"./packages/{name}" for name in PACKAGES]
    run(uv, "pip", "install", f"--python={python}", "--no-sources", *paths, cwd=folder)
    installed = list(folder.glob("venv/lib/*/site-packages/calfkit*.dist-info"))
    origins = {json.loads((info / "direct_url.json").read_text())["url"] for info in installed}
    assert origins == {(folder / path).as_uri() for path in paths}
    return python


@pytest.fixture
def mesh(broker, processes, earlier_python):
    return Mesh(broker, processes, {"old": earlier_python, "new": sys.executable})
