"""The options of the chaos run, and one cluster for the whole folder."""

import pytest

from harness.kafka import KafkaCluster


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="over 2,000 runs, under 41 faults")
    parser.addoption("--chaos-seed", type=int, default=0, help="orders the faults of --long")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("cluster"), routes=2) as started:
        yield started


@pytest.fixture
def say(capsys):
    """Prints a measurement, even when the test passes."""

    def show(line):
        with capsys.disabled():
            print(f"\n{line}", end="", flush=True)

    return show
