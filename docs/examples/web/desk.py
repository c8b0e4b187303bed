"""The agent behind the page. Its model follows a script, so it needs no key."""

import asyncio
import json
from collections.abc import AsyncIterator

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

from calfkit import Interactive, StatelessAgent, ToolContext, agent_tool
from calfkit.models import History


@agent_tool
async def refund(ctx: ToolContext, order: str, euros: float) -> str:
    """Pay a customer back for an order."""
    print(f"Paying {euros:.2f} euros, with the idempotency key {ctx.idempotency_key}.")
    return f"{euros:.2f} euros are on their way back to you."


async def script(
    messages: list[ModelMessage], info: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    last = History(messages).to_messages()[-1]
    if last.role == "user":
        text = f"You wrote: “{last.content}” I will ask a colleague to approve a refund."
    else:
        text = f"Thank you for waiting. {last.content}"
    for word in text.split():
        await asyncio.sleep(0.04)
        yield f"{word} "
    if last.role == "user":
        yield {0: DeltaToolCall("refund", json.dumps({"order": "A-1042", "euros": 24.9}))}


desk = StatelessAgent(
    "desk",
    system_prompt="You work at a shop's support desk.",
    model_client=FunctionModel(stream_function=script),  # Or OpenAIModelClient("gpt-6.1-sol").
    tools=[refund],
    permission=Interactive(timeout=24 * 3600),
)
