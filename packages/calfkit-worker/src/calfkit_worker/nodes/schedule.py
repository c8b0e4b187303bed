"""A node that prompts an agent at set times."""

import time
from collections.abc import Mapping
from math import inf
from typing import Any

from calfkit_client.runs.prompts import Prompt, content_of
from calfkit_client.ticks import next_tick
from calfkit_core.content import transcript
from calfkit_core.content.history import History
from calfkit_core.content.state import State
from calfkit_core.formats.rows import Link, TickRule
from calfkit_core.formats.topics import agent_input
from calfkit_core.limits import MIN_TICK_SECONDS, check_delay, check_node_name
from calfkit_core.values import exact_json
from calfkit_worker.contract.actions import Call
from calfkit_worker.contract.context import SeamContext
from calfkit_worker.contract.node import Definition, Node
from calfkit_worker.contract.timetable import Timetable
from calfkit_worker.nodes.definition import BaseNodeDef


class Schedule(BaseNodeDef):
    """Starts a run at each tick, for as long as any worker hosts it.

    A tick is skipped while the last one's run goes on. Those missed in an outage make one run.

    Args:
        agent: The name of the agent or custom node to prompt.
        cron: Five fields, as in `"0 8 * * MON-FRI"`.
        timezone: The IANA name of the zone that `cron` is in. Default: UTC.
        every: In place of `cron`: seconds between ticks, counted from the Unix epoch.
        deps: JSON values that every tool and seam in each run can read.
    """

    def __init__(
        self,
        name: str,
        *,
        agent: str,
        prompt: Prompt,
        cron: str | None = None,
        timezone: str | None = None,
        every: float | None = None,
        deps: Mapping[str, Any] | None = None,
    ) -> None:
        rule = _rule_of(cron, timezone, every)
        when = f"every {every:g} s" if every else f"at {rule.cron} ({timezone or 'UTC'})"
        super().__init__(name, description=f"Prompts {check_node_name(agent)} {when}.")
        if not isinstance(deps, Mapping | None):
            raise TypeError(f"deps must be a dict of JSON values, not {type(deps).__name__}.")
        timetable = Timetable(rule, content_of(prompt), exact_json(deps or {}, "deps"))
        self._define(_Schedule(self, agent, timetable))


def _rule_of(cron: str | None, timezone: str | None, every: float | None) -> TickRule:
    if (cron is None) == (every is None):
        raise ValueError("Give a Schedule either cron= or every=, and not both.")
    if every is not None:
        if timezone is not None:
            raise ValueError("every= counts seconds, whatever the timezone. Use cron= with one.")
        if check_delay("every", every) < MIN_TICK_SECONDS:
            raise ValueError(f"every must be at least {MIN_TICK_SECONDS} seconds, not {every!r}.")
        return TickRule(every=every)
    if not (isinstance(cron, str) and isinstance(timezone, str | None)):
        raise TypeError('cron and timezone are strings, such as "0 8 * * *" and "Europe/Oslo".')
    rule = TickRule(cron=" ".join(cron.split()), timezone=timezone)
    if next_tick(rule, time.time()) == inf:
        raise ValueError(f"No date matches the cron expression {cron!r:.80}.")
    return rule


class _Schedule(Node):
    """Each tick opens a frame, which calls the agent and ends with its answer."""

    kind = "schedule"

    def __init__(self, definition: Definition, agent: str, timetable: Timetable) -> None:
        super().__init__(definition)
        self.timetable = timetable
        self._agent = agent
        self._agent_topic = agent_input(agent)

    def topic_names(self) -> list[str]:
        return [*super().topic_names(), self._agent_topic]

    def links(self) -> list[Link]:
        return [Link(how="starts", kind="agent", name=self._agent)]

    async def body(self, ctx: SeamContext) -> Any:
        if answer := ctx.callee_result:
            return answer.parts
        history = History([])
        history.append(transcript.prompt(ctx.payload, None))
        return Call(self._agent_topic, State(message_history=history), isolate_state=True)
