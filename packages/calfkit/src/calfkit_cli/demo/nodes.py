"""The demo's two workers. Each tells `ck demo` what it does, a line at a time on stdout."""

import asyncio
import signal
import sys
from collections.abc import Callable
from typing import Any

from pydantic_ai.models import Model

from calfkit_cli.output.problems import Problem, reported
from calfkit_client.client import Client
from calfkit_worker.nodes.agent.agent import StatelessAgent
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.nodes.tool.tool import agent_tool
from calfkit_worker.testing.model import ScriptedModel, ScriptedRequest, tool_call
from calfkit_worker.worker import Worker

_ORDER = "A-1042"
_PRICE = 49.0


def _tools(slow: list[str], crashed: asyncio.Event) -> list[Any]:
    async def begin(name: str) -> None:
        print("ran", name)
        if name in slow:
            print("held", name)
            await crashed.wait()  # So the crash comes in mid-run on any machine.

    @agent_tool
    async def lookup_order(order_id: str) -> dict[str, Any]:
        """Find what an order holds, and what was paid for it."""
        await begin("lookup_order")
        return {"item": "kettle", "paid": _PRICE}

    @agent_tool
    async def issue_refund(order_id: str, amount: float) -> str:
        """Pay an amount back to the customer."""
        await begin("issue_refund")
        return f"refunded ${amount:.2f}"

    return [lookup_order, issue_refund]


def _scripted_turn(request: ScriptedRequest) -> Any:
    """Go by the conversation alone, so the last turn shows that the new worker has all of it."""
    match [message.content for message in request.messages if message.role == "tool"]:
        case []:
            return tool_call("lookup_order", order_id=_ORDER)
        case [_]:
            return tool_call("issue_refund", order_id=_ORDER, amount=_PRICE)
        case [*_, refund]:
            return f"Sorry about the kettle. I have {refund} for order {_ORDER}."


def _model(choice: str) -> Model:
    if not choice:
        return ScriptedModel(_scripted_turn)
    from calfkit_providers import model_clients

    provider, _, name = choice.partition(":")
    clients: dict[str, Callable[[str], Model]] = {
        "openai": model_clients.OpenAIModelClient,
        "anthropic": model_clients.AnthropicModelClient,
        "ollama": model_clients.OllamaModelClient,
    }
    try:
        return clients[provider](name)
    except ValueError as error:
        raise Problem(str(error)) from None


async def _serve(role: str, address: str, model: str) -> None:
    crashed = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, crashed.set)
    # Nobody knows which tools a real model will call, so its first call is the slow one.
    tools = _tools(["issue_refund", "lookup_order"] if model else ["issue_refund"], crashed)
    nodes: list[BaseNodeDef] = tools
    if role == "agent":
        prompt = "You are a shop's support agent. Look an order up before you refund it."
        chosen = _model(model)
        nodes = [StatelessAgent("support", system_prompt=prompt, model_client=chosen, tools=tools)]
    async with Client.connect(address) as client, Worker(client, nodes):
        print("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    with reported():
        asyncio.run(_serve(*sys.argv[1:]))
