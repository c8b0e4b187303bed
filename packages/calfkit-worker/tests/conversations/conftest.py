import pytest

from harness.nodes.talk import Desk


@pytest.fixture
def partitions():
    """How many each topic of `client` gets."""
    return 2


@pytest.fixture
def chat(client):
    return client.agent("desk").conversation("ada")


@pytest.fixture
def desk():
    return Desk()
