"""The nodes that the CLI's tests talk to. The first word of a prompt says what an agent does."""

import asyncio
from pathlib import Path

from pydantic_ai.models.function import FunctionModel

from calfkit import (
    AllowAll,
    Handoff,
    Interactive,
    Messaging,
    Pricing,
    StatelessAgent,
    ToolAllowlist,
    agent_tool,
)
from calfkit.testing import ScriptedModel, tool_call

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m[bold red]x[/] [/nope] :smile: \u202eback\rspace"


@agent_tool
def lookup(text: str) -> str:
    """Find an order."""
    return f"found {text}"


@agent_tool
def refund(amount: int) -> str:
    """Pay back."""
    return f"paid {amount}"


@agent_tool
def broken(text: str) -> str:
    """Fail."""
    raise ValueError(text) from KeyError("sku")


@agent_tool
async def stall() -> str:
    """Never answer."""
    await asyncio.Event().wait()


def script(request):
    prompts = [message.content for message in request.messages if message.role == "user"]
    last = request.messages[-1]
    if last.role == "tool":
        return f"Result: {last.content}"
    verb, _, rest = last.content.partition(" ")
    rest = HOSTILE if rest == "hostile" else rest
    return {
        "lookup": tool_call("lookup", text=rest),
        "refund": tool_call("refund", amount=40),
        "break": tool_call("broken", text=rest),
        "stall": tool_call("stall"),
        "consult": tool_call("message_agent", name="billing", message=rest),
        "transfer": tool_call("handoff_to_agent", name="billing", message="a billing matter"),
        "recall": " | ".join(prompts),
    }.get(verb, f"Echo: {rest or verb}")


def billing_script(request):
    if request.messages[-1].content.endswith("look it up"):
        return tool_call("lookup", text="A-2")
    return f"Billing has read {len(request.messages)} messages."


async def halting_speech(messages, info):
    yield "The first half"
    while not Path("go").exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.02)
    yield ", and the rest."


tools = [lookup, refund, broken, stall]
triage = StatelessAgent(
    "triage",
    description="Greets [everyone]",
    model_client=ScriptedModel(script),
    tools=tools,
    peers=[Messaging("billing"), Handoff("billing")],
    permission=ToolAllowlist({"lookup", "broken", "stall"}, fallback=Interactive()),
    pricing=Pricing(3, 15),
)
billing = StatelessAgent(
    "billing",
    model_client=ScriptedModel(billing_script),
    tools=[lookup],
    permission=AllowAll(),
    pricing=Pricing(3, 15),
)
orator = StatelessAgent("orator", model_client=FunctionModel(stream_function=halting_speech))
nodes = [triage, billing, orator, *tools]
