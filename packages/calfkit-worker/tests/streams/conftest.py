import pytest

from calfkit import agent_tool
from calfkit_worker.runtime.hosted_node import HostedNode


@pytest.fixture
def refund():
    @agent_tool
    async def refund(ctx) -> str:
        refund.keys.append(ctx.idempotency_key)
        return "paid"

    refund.keys = []
    return refund


@pytest.fixture
def small_buffers(monkeypatch):
    """Records that wait for their key fill a buffer at once, and so move to the journal."""
    monkeypatch.setattr(HostedNode, "buffer_size", 2)


@pytest.fixture(params=["in memory", "in the journal"])
def either_wait(request):
    if request.param == "in the journal":
        request.getfixturevalue("small_buffers")
