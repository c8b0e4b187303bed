"""Lets a consult that has used up its share of a budget go on with what the others left.

It fails, saying that it wants more, and is kept. Once its whole batch has answered, its caller
resumes it with a new share, or asks its own caller in the same way. So no cap is ever passed.
"""

import sys
from collections.abc import Mapping

from calfkit_core.budget import Budget, Share, Spend, exhausted, share, tighter
from calfkit_core.formats.wire import CallMessage
from calfkit_worker.contract.actions import Answer
from calfkit_worker.contract.node import Node

_NO_CAP = Budget(max_turns=sys.maxsize)
_LENT = 0.9
"""The rest is the caller's, so that it can still answer if a consult never does."""


def lent(node: Node, call: CallMessage, spent: Spend, branches: int) -> list[Budget] | None:
    """Divide what is left among the consults that want more, if anything is."""
    if (whole := node.budget_for(call.budget)) is None:
        return None
    tokens, cost = whole.max_tokens, whole.max_cost_usd
    pool = Budget(
        int(whole.max_turns * _LENT), tokens and int(tokens * _LENT), cost and cost * _LENT
    )
    if exhausted(pool, spent):
        return None
    return [share(pool, spent, branches, place) for place in range(branches)]


def is_lost(answers: Mapping[str, Answer]) -> bool:
    """Whether the batch has a failure that no budget would fix."""
    return any(a.report and a.parts is None and not a.wants_budget for a in answers.values())


def may_ask(node: Node, call: CallMessage, spent: Spend) -> bool:
    """Whether a larger share would be of use, which it is not beyond an agent's own budget."""
    if call.share is None:
        return False
    return not exhausted(_own_caps(node, call.share), call.share.earlier + spent)


def is_short(node: Node, call: CallMessage, spent: Spend) -> bool:
    """Whether its share alone keeps the frame from another turn."""
    return bool(call.budget and exhausted(call.budget, spent)) and may_ask(node, call, spent)


def raised(node: Node, call: CallMessage, spent: Spend) -> CallMessage:
    """Hold a resumed call to the agent's own budget, though its spending is counted afresh."""
    if call.share is None:
        return call
    earlier = call.share.earlier + spent
    budget = tighter(call.budget, share(_own_caps(node, call.share), earlier, 1))
    return call.model_copy(
        update={"budget": budget, "share": Share(caps=call.share.caps, earlier=earlier)}
    )


def handed_on(node: Node, call: CallMessage) -> Share | None:
    return call.share and Share(caps=_own_caps(node, call.share), earlier=call.share.earlier)


def _own_caps(node: Node, given: Share) -> Budget:
    return node.budget_for(given.caps or _NO_CAP) or _NO_CAP
