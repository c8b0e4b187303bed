"""Names that programs write with a type in brackets, which Python evaluates as it defines them."""

import calfkit
import calfkit.mcp
from calfkit import LifecycleContext, ResourceSetupContext, ServingContext, StatelessAgent, Worker
from calfkit.testing import MemoryMesh, ScriptedModel


async def test_agents_and_hook_contexts_take_a_type():
    agent = StatelessAgent[str]("greeter", model_client=ScriptedModel("Hello."))
    owners = []

    @agent.resource("log")
    def log(ctx: ResourceSetupContext[StatelessAgent[str]]):
        yield owners.append(ctx.owner)

    @agent.on_startup
    def starting(ctx: LifecycleContext[StatelessAgent[str]]):
        owners.append(ctx.owner)

    @agent.after_startup
    def serving(ctx: ServingContext[StatelessAgent[str] | Worker]):
        owners.append(ctx.owner)

    async with MemoryMesh(agent) as client:
        assert (await client.agent("greeter").execute("Hi.")).output == "Hello."
    assert owners == [agent] * 3


def test_toolbox_selector_has_one_identity_under_each_name():
    assert calfkit.MCPToolbox is calfkit.mcp.MCPToolbox is calfkit.Toolbox
