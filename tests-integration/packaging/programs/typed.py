"""Type-checked and never run. Both checkers fail on an `ignore` that hides no error."""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=error

from collections.abc import Iterator
from typing import Any, assert_type

from pydantic import BaseModel

from calfkit import (
    AnthropicModelClient,
    BackendAgent,
    Budget,
    Client,
    ErrorReport,
    GateResult,
    Handoff,
    Interactive,
    Messaging,
    NodeFaultError,
    ProgressEvent,
    QualityGate,
    RunFailed,
    ServingContext,
    StatelessAgent,
    ToolAllowlist,
    ToolCallEvent,
    ToolContext,
    Worker,
    agent_tool,
    consumer,
    surface_to_model,
)
from calfkit.backends import CodexBackend, OllamaBackend
from calfkit.events import Allow, Message, TextChunk, TurnEnd
from calfkit.mcp import MCPToolboxNode, StdioServerParameters
from calfkit.models import ConsumerContext
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call


class Refund(BaseModel):
    order: int
    cents: int


@agent_tool
def lookup(order: int) -> str:
    """Look up an order."""
    return f"Order {order} has shipped."


@agent_tool(timeout=30, repeat_safe=False)
async def pay(ctx: ToolContext, order: int, cents: int) -> str:
    """Pay a refund."""
    return f"{ctx.idempotency_key}: {cents} for {order}"


@pay.resource("ledger")
def ledger(ctx: object) -> Iterator[list[int]]:
    yield []


@consumer(subscribe_topics="refunds")
def audit(ctx: ConsumerContext[Any]) -> None:
    print(ctx.output)


def modest(ctx: object, output: Refund) -> GateResult:
    return GateResult(output.cents < 10_000)


def announce(ctx: ServingContext[Worker], agent: StatelessAgent[Refund]) -> None:
    assert_type(ctx.owner, Worker)


files = MCPToolboxNode("files", connection_params=StdioServerParameters(command="files"))
coder = BackendAgent("coder", backend=CodexBackend(permission=Interactive(timeout=60)))
support = StatelessAgent(
    "support",
    system_prompt="Settle refunds.",
    model_client=AnthropicModelClient("claude-sonnet-5-5", max_tokens=2000),
    tools=[lookup, pay, files],
    peers=[Messaging("coder"), Handoff("billing")],
    final_output_type=Refund,
    publish_topic="refunds",
    budget=Budget(max_turns=10),
    gates=[QualityGate("modest", modest)],
    permission=ToolAllowlist({"lookup"}, fallback=Interactive()),
    on_tool_error=surface_to_model(),
)


async def results(client: Client) -> None:
    assert_type((await client.agent("support").execute("Hi")).output, str)
    refunds = client.agent("support", output_type=Refund)
    result = await refunds.execute("Refund order 7.", deps={"user": 1}, timeout=60)
    assert_type(result.output, Refund)
    assert_type(result.usage.total_tokens, int | None)
    handle = await refunds.start("And 8.", message_history=result.message_history)
    assert_type((await handle.result()).output, Refund)
    attached = await client.attach(handle.correlation_id, output_type=list[Refund])
    assert_type((await attached.result()).output, list[Refund])
    try:
        await handle.result()
    except NodeFaultError as error:
        assert_type(error.report, ErrorReport)


async def streams(client: Client) -> None:
    handle = await client.agent("support").start("Hi", progress=True)
    async for event in handle.stream():
        match event:
            case ProgressEvent(event=TextChunk(text=text)):
                assert_type(text, str)
            case ToolCallEvent():
                assert_type(event.name, str)
            case RunFailed():
                assert_type(event.report, ErrorReport)
            case _:
                pass
    for pending in await client.approvals.list():
        await client.approvals.resolve(pending.id, Allow())
    async with OllamaBackend("qwen3") as backend:
        async for said in backend.chat([Message("user", "Hi")]):
            if isinstance(said, TurnEnd):
                assert_type(said.text, str)


async def hosting() -> None:
    assert_type(lookup(7), str)
    assert_type(client := Client.connect("localhost:9092"), Client)
    await Worker(client, [support, lookup, pay, files, coder, audit]).run()
    model = ScriptedModel([tool_call("lookup", order=7), "It has shipped."])
    async with MemoryMesh(StatelessAgent("test", model_client=model), lookup) as in_memory:
        assert_type(in_memory, Client)


async def mistakes(client: Client) -> None:
    lookup("seven")  # type: ignore[arg-type]
    await client.agent("support").execute("Hi", dedline=5)  # type: ignore[call-arg]
    result = await client.agent("support", output_type=Refund).execute("Hi")
    print(result.output.dollars)  # type: ignore[attr-defined]
