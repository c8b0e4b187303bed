"""`nox -s bump` keeps the packages on one version."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANIFESTS = [p.relative_to(ROOT) for p in ROOT.glob("packages/*/pyproject.toml")]
MANIFESTS.append(Path("pyproject.toml"))


@pytest.fixture
def bump(tmp_path):
    for path in [*MANIFESTS, Path("noxfile.py")]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / path)
    command = [sys.executable, "-m", "nox", "-s", "bump", "--"]
    return lambda *args: subprocess.run(
        [*command, *args], cwd=tmp_path, capture_output=True, text=True
    )


def declared(manifest):
    """Its version, its requirements on our packages, and those on others."""
    project = tomllib.loads(manifest.read_text())["project"]
    groups = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
    required = {requirement for group in groups for requirement in group}
    ours = {requirement for requirement in required if requirement.startswith("calfkit")}
    return project["version"], ours, required - ours


def test_every_version_and_pin_is_raised_and_nothing_else(bump, tmp_path):
    assert bump("v99.1.0").returncode == 0
    for manifest in MANIFESTS:
        _, pins, others = declared(ROOT / manifest)
        raised = {f"{pin.partition('==')[0]}==99.1.0" for pin in pins}
        assert declared(tmp_path / manifest) == ("99.1.0", raised, others)


@pytest.mark.parametrize(
    ("args", "reason"),
    [([], "Give one version"), (["soon"], "Give one version"), (["0.9"], "not above")],
)
def test_version_that_is_no_raise_changes_nothing(bump, tmp_path, args, reason):
    result = bump(*args)
    assert result.returncode != 0
    assert reason in result.stderr
    assert all((tmp_path / m).read_text() == (ROOT / m).read_text() for m in MANIFESTS)
