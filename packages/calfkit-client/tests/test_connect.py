import subprocess
import sys

import pytest

from calfkit import Client, Worker
from calfkit_client.client import connection_of


def servers(client):
    return connection_of(client).transport.options.servers


@pytest.mark.parametrize(
    "written",
    [
        " Localhost:9092, localhost:9093 ",
        "kafka://localhost:9092,kafka://localhost:9093/",
        "PLAINTEXT://localhost;localhost:9093\r\n",
        '"localhost:9092 localhost:9093,"',
        "localhost:9092,localhost:9093,localhost",
    ],
)
def test_addresses_are_read_as_people_write_them(written, monkeypatch):
    monkeypatch.setenv("CALFKIT_MESH_URL", written)
    clean = ("localhost:9092", "localhost:9093")
    assert servers(Client.connect()) == clean
    assert servers(Client.connect(written)) == clean
    assert servers(Client.connect([written])) == clean


def test_address_is_the_argument_then_the_variable_then_localhost(monkeypatch):
    assert servers(Client.connect()) == ("localhost:9092",)
    monkeypatch.setenv("CALFKIT_MESH_URL", " ")
    assert servers(Client.connect()) == ("localhost:9092",)
    monkeypatch.setenv("CALFKIT_MESH_URL", "127.0.0.1:1")
    assert servers(Client.connect()) == ("127.0.0.1:1",)
    assert servers(Client.connect("[::1]:2")) == ("[::1]:2",)


@pytest.mark.parametrize(
    "address",
    ["", "localhost:0", "localhost:70000", "localhost:port", "https://localhost"],
)
def test_bad_address_shows_the_right_form(address):
    with pytest.raises(ValueError, match=r"host:port|localhost:9092"):
        Client.connect(address)


@pytest.mark.parametrize("address", ["me:hunter2@localhost", "kafka://me:hunter2@localhost"])
def test_password_in_an_address_is_refused_without_being_repeated(address):
    with pytest.raises(ValueError, match="security=") as raised:
        Client.connect(address)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_request_size": 1}, "max_message_bytes"),
        ({"sasl_plain_password": "hunter2"}, "security="),
        ({"security_protocol": "SSL"}, "security="),
        ({"security": "SSL"}, "faststream.security"),
        ({"lingr_ms": 1}, "Did you mean 'linger_ms'"),
        ({"acks": 0}, "lost message"),
        ({"acks": 2}, "1 or 'all'"),
        ({"compression_type": "zip"}, "gzip"),
        ({"max_message_bytes": 0}, "at least 1"),
        ({"firehose_buffer_size": 0}, "at least 1"),
        ({"inbox_topic": "my inbox"}, "not a valid topic name"),
    ],
)
def test_bad_option_says_what_to_do(options, advice):
    with pytest.raises((TypeError, ValueError), match=advice) as raised:
        Client.connect(**options)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("option", ["max_partition_fetch_bytes", "fetch_max_bytes"])
def test_worker_cannot_size_its_consumers_apart_from_the_producers(option):
    with pytest.raises(ValueError, match="max_message_bytes"):
        Worker(Client.connect(), extra_subscribe_kwargs={option: 1})


@pytest.mark.parametrize(("size", "fetch"), [(2**20, 50 * 2**20), (2**26, 2**26)])
def test_one_size_reaches_producers_and_consumers(size, fetch):
    options = connection_of(Client.connect(max_message_bytes=size)).transport.options
    assert options.producer()["max_request_size"] == size
    assert options.consumer()["max_partition_fetch_bytes"] == size
    assert options.consumer()["fetch_max_bytes"] == fetch


@pytest.mark.parametrize("setting", [None, True, False])
def test_idempotence_reaches_a_workers_producer_and_is_unset_by_default(setting):
    worker = Worker(Client.connect(enable_idempotence=setting))
    producer = worker._plan.connection.broker.options.producer()
    assert producer.get("enable_idempotence") is setting
    assert producer["acks"] == "all"


@pytest.mark.parametrize(
    "address", [{}, {"name": "a", "topic": "b"}, {"name": "../a"}, {"topic": "a b"}]
)
def test_gateway_needs_one_valid_address(address):
    with pytest.raises(ValueError, match=r"either a name or topic|not a valid"):
        Client.connect().agent(**address)


def test_making_a_client_loads_no_model_library():
    program = "import sys; from calfkit import Client; Client.connect(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "aiokafka" in loaded
    assert not {"pydantic_ai", "faststream", "openai", "anthropic", "mcp"} & set(loaded)
