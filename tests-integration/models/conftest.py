import pytest

from calfkit import BackendAgent, NodeFaultError, StatelessAgent, agent_tool
from calfkit.backends import ModelBackend
from calfkit.testing import MemoryMesh


class Host:
    """Puts a model on the mesh: in an agent, in one that streams, or in a backend."""

    def __init__(self, kind):
        self.kind = kind
        self.refunds = []

    async def run(self, model, budget=None, **options):
        @agent_tool
        async def refund(euros: int) -> str:
            self.refunds.append(euros)
            return "Paid."

        if self.kind == "backend":
            nodes = [BackendAgent("desk", backend=ModelBackend(model), **options)]
        else:
            nodes = [
                StatelessAgent("desk", model_client=model, tools=[refund], retry=None, **options),
                refund,
            ]
        async with MemoryMesh(*nodes) as client:
            desk = client.agent("desk")
            return await desk.execute("Go.", progress=self.kind == "streamed", budget=budget)

    async def fault(self, model, **options):
        with pytest.raises(NodeFaultError) as raised:
            await self.run(model, **options)
        return raised.value.report


@pytest.fixture(params=["whole", "streamed", "backend"])
def host(request):
    return Host(request.param)
