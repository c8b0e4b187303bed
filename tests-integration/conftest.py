"""Fixtures for tests on real brokers and real processes."""

import os
from types import SimpleNamespace

import pytest

from harness.brokers.tansu import TansuBroker
from harness.brokers.transports import Transports
from harness.kafka import KafkaBroker, SecureKafkaBroker
from harness.processes import Processes
from harness.provider import Provider

EXTERNAL = os.environ.get("CALFKIT_TEST_BROKER", "").strip()
OWN_BROKERS = {"tansu": TansuBroker, "kafka": KafkaBroker}


def chosen_brokers(config):
    chosen = config.getoption("--broker") or [*OWN_BROKERS, *(["external"] if EXTERNAL else [])]
    if "external" in chosen and not EXTERNAL:
        raise pytest.UsageError("--broker=external needs an address in CALFKIT_TEST_BROKER.")
    return list(dict.fromkeys(chosen))


def pytest_generate_tests(metafunc):
    if "broker_name" in metafunc.fixturenames:
        # With `--dist loadgroup` each shared broker is started by one xdist worker only. A test
        # with a broker of its own need not wait in that worker's queue.
        is_shared = "private_broker" not in metafunc.fixturenames
        names = []
        for name in chosen_brokers(metafunc.config):
            marks = [pytest.mark.xdist_group(name)] if is_shared else []
            if name == "tansu" and metafunc.definition.get_closest_marker("slow_on_tansu"):
                marks.append(pytest.mark.slow)
            names.append(pytest.param(name, marks=marks))
        metafunc.parametrize("broker_name", names, scope="session")


@pytest.fixture(scope="session")
def broker(broker_name, request):
    """Each broker in turn, with `.address` and `.name`. Tests share it, so use `unique` names."""
    if broker_name == "external":
        return SimpleNamespace(name="external", address=EXTERNAL)
    return request.getfixturevalue(f"{broker_name}_broker")


@pytest.fixture
def private_broker(broker_name, tmp_path_factory):
    """Each broker in turn, started for this test alone, which may stop, pause and restart it."""
    if broker_name == "external":
        pytest.skip("This test stops its broker, so it needs one of its own.")
    with OWN_BROKERS[broker_name](tmp_path_factory.mktemp(broker_name)) as started:
        yield started


def broker_fixture(kind, scope):
    @pytest.fixture(scope=scope)
    def fixture(request, tmp_path_factory):
        if kind.name not in chosen_brokers(request.config):
            pytest.skip(f"--broker leaves out {kind.name}.")
        with kind(tmp_path_factory.mktemp(kind.name)) as started:
            yield started

    return fixture


tansu_broker = broker_fixture(TansuBroker, "session")
kafka_broker = broker_fixture(KafkaBroker, "session")
secure_broker = broker_fixture(SecureKafkaBroker, "module")


@pytest.fixture
def processes(tmp_path_factory, home):
    """Starts programs, and kills them when the test ends. A failure shows what they printed."""
    with Processes(tmp_path_factory.mktemp("processes"), home) as started:
        yield started
    for process in started.started:
        print(f"--- {process.log} ---\n{process.output[-8000:]}")


@pytest.fixture
async def opened():
    """Opens Kafka transports, readers and group members, and closes them when the test ends."""
    async with Transports() as transports:
        yield transports


@pytest.fixture
async def transport(opened, broker):
    return await opened.connect(broker.address)


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider
