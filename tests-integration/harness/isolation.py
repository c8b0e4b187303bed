"""The pytest plugin that keeps the developer's keys, proxies, settings and home out of all tests.

`AMBIENT` is the environment as pytest found it. Give it to package installers, which need the
real configuration and caches, and never to the code under test.
"""

import os
import tempfile
from pathlib import Path

import pytest

AMBIENT = dict(os.environ)
CACHE = Path(AMBIENT.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "calfkit"

# A list of what to keep stays right when a provider invents another variable.
_KEPT = {"CALF_TANSU_BIN", "CI", "JAVA_HOME", "LANG", "LD_LIBRARY_PATH", "PATH", "TMPDIR", "USER"}
_KEPT_PREFIXES = ("CALFKIT_TEST_", "COVERAGE_", "LC_", "PYTEST_", "PYTHON")


def clean_environment(home):
    kept = {k: v for k, v in AMBIENT.items() if k in _KEPT or k.startswith(_KEPT_PREFIXES)}
    return kept | {"HOME": str(home)}


def pytest_addoption(parser):
    parser.addoption(
        "--broker",
        action="append",
        choices=["tansu", "kafka", "external"],
        help="run on this broker only (repeatable); 'external' is CALFKIT_TEST_BROKER",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    # Before any test module is imported, and after xdist's workers inherited the real environment.
    home = tempfile.TemporaryDirectory(prefix="calfkit-home-")
    patch = pytest.MonkeyPatch()
    session.config.add_cleanup(home.cleanup)
    session.config.add_cleanup(patch.undo)
    for name in os.environ.keys() - clean_environment(home.name).keys():
        if not name.startswith("PYTEST_"):
            patch.delenv(name)
    patch.setenv("HOME", home.name)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """This test's own empty home directory."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(path))
    return path
