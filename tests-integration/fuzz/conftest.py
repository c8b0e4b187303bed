import json
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parents[2] / "packages/calfkit-worker/tests/formats/golden"


@pytest.fixture(scope="session")
def golden():
    """Gives the lines of the golden files whose names start so."""

    def golden(name):
        paths = sorted(GOLDEN.glob(f"{name}.*"))
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]

    return golden
