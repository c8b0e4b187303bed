"""Stands in for a language model, so that the desk needs no key. It follows a few fixed rules."""

import json
import re

from calfkit.testing import ScriptedModel, tool_call


def scripted_model() -> ScriptedModel:
    return ScriptedModel(_turn)


def _turn(request):
    if "list_refunds" in request.tools:
        return _as_reporter(request.messages[-1])
    said = [message.content for message in request.messages if message.role == "user"]
    # The order that was named last, perhaps in an earlier turn of the conversation.
    order_id = ["", *re.findall(r"\b[A-Z]-\d+\b", " ".join(said).upper())][-1]
    if "refund" in request.tools:
        return _as_refunds(request.messages[-1], order_id)
    return _as_desk(request.messages[-1], order_id)


def _as_desk(last, order_id):
    if last.role == "user":
        if order_id and re.search("broken|lost|refund", last.content.lower()):
            return tool_call("handoff_to_agent", name="refunds", message=f"Refund {order_id}.")
        return tool_call("list_orders")
    if last.name != "list_orders":
        return "I cannot reach our refunds desk just now."
    orders = json.loads(last.content)
    shown = [order_id] if order_id in orders else orders
    lines = [
        f"{each} is a {orders[each]['item']}, for ${orders[each]['dollars']}." for each in shown
    ]
    return " ".join(lines) or "You have no orders."


def _as_refunds(last, order_id):
    if last.role == "user":
        return tool_call("list_orders")
    if last.name == "refund":
        return last.content.splitlines()[-1]
    if order := json.loads(last.content).get(order_id):
        return tool_call("refund", order_id=order_id, dollars=order["dollars"])
    return "I cannot find that order."


def _as_reporter(last):
    if last.role == "user":
        return tool_call("list_refunds")
    refunds = json.loads(last.content)
    return f"Refunds so far: {len(refunds)}, for ${sum(refunds.values())} in all."
