"""The desk's agents, and what starts their runs. Serve `nodes`."""

import os

from pydantic_ai.models import Model

from calfkit import (
    Agent,
    Allow,
    BaseNodeDef,
    Deny,
    Handoff,
    Interactive,
    Schedule,
    Start,
    consumer,
)
from calfkit.events import PermissionRequest
from calfkit.models import ConsumerContext
from support_desk.scripted import scripted_model
from support_desk.shop import list_orders, list_refunds, refund

DAY = 24 * 3600


class RefundPolicy:
    """Refunds of up to $20 go through, and larger ones wait for an operator."""

    async def decide(self, request: PermissionRequest) -> Allow | Deny:
        if request.tool == "refund" and request.detail["args"]["dollars"] > 20:
            return await Interactive(timeout=3 * DAY).decide(request)
        return Allow()


def lost_parcel(record) -> Start | None:
    """Start a run for each of the carrier's records that tells of a lost parcel."""
    parcel = record.json()
    if parcel["status"] != "lost":
        return None
    prompt = f"The carrier has lost order {parcel['order']}."
    return Start(prompt, deps={"customer": parcel["customer"]})


@consumer(subscribe_topics="emails")
def mailer(ctx: ConsumerContext[dict[str, str]]) -> None:
    """Stands in for the system that sends the shop's emails."""
    print(f"Email to {ctx.output['to']}: {ctx.output['text']!r}")


def build(model: Model | str) -> list[BaseNodeDef]:
    desk = Agent(
        "desk",
        description="Answers customers' questions about their orders.",
        system_prompt="You answer a shop's customers. If money may be owed, hand over to refunds.",
        model_client=model,
        tools=[list_orders],
        peers=[Handoff("refunds")],
        keep_conversations=30 * DAY,
    )
    refunds = Agent(
        "refunds",
        description="Refunds an order that is broken or lost.",
        system_prompt="Refund what was paid for the order. Tell the customer what you did.",
        model_client=model,
        tools=[list_orders, refund],
        permission=RefundPolicy(),
        subscribe_topics="parcels",
        prompt_from=lost_parcel,
        publish_topic="emails",
        publish_as=lambda ctx: {"to": ctx.deps.get("customer", "manager"), "text": ctx.output},
    )
    reporter = Agent(
        "reporter",
        description="Reports on refunds to the shop's manager.",
        system_prompt="Report on the shop's refunds in one sentence.",
        model_client=model,
        tools=[list_refunds],
        publish_topic="emails",
        publish_as=lambda ctx: {"to": "manager", "text": ctx.output},
    )
    # Each minute, so that you see it. A shop would write cron="0 8 * * *".
    report = Schedule("report", agent="reporter", prompt="How do refunds stand?", every=60)
    return [desk, refunds, reporter, report, list_orders, refund, list_refunds, mailer]


nodes = build(os.environ.get("DESK_MODEL") or scripted_model())
