import pytest


@pytest.fixture
def ran():
    """What a test's tool was run with."""
    return []
