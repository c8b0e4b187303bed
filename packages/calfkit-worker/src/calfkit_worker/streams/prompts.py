"""Has `prompt_from` read the record of a call that is still empty."""

from functools import partial
from typing import Any

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Transport, describe_one
from calfkit_client.tables.spreads import Spreads
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.faults import ErrorReport, FaultTypes, report_exception
from calfkit_core.formats.wire import CallMessage, Trigger
from calfkit_core.values import exact_json, json_value
from calfkit_worker.contract.node import Node
from calfkit_worker.contract.triggers import Start
from calfkit_worker.services.outbox import REFUSED
from calfkit_worker.streams.records import as_shown, kept_record
from calfkit_worker.user_code import call_user, is_failure


class Prompter:
    def __init__(
        self, node: Node, transport: Transport, retry: BrokerRetry, spreads: Spreads
    ) -> None:
        self._node = node
        self._transport = transport
        self._retry = retry
        self._spreads = spreads
        self._partitions: int | None = None

    async def read(self, call: CallMessage) -> CallMessage | ErrorReport | None:
        """Return the call as it is to run, or why it cannot, or `None` to skip its record."""
        node, record = self._node, kept_record(self._node, call)
        if not (record and node.prompt_from):
            return _unreadable("It waited for its key, and the agent has no prompt_from any more.")
        try:
            given = await call_user(node.prompt_from, as_shown(record))
            start = given if isinstance(given, Start) else Start(given)
            body = json_value(start.prompt, "The prompt")
            deps = exact_json(start.deps or {}, "deps")
        except BaseException as error:
            if not is_failure(error):
                raise
            cause = report_exception(error)
            return _unreadable(f"prompt_from raised {type(error).__name__}: {cause.message}", cause)
        if body is None:
            return None
        changes: dict[str, Any] = {"is_unread": None, "conversation": start.conversation}
        try:
            if start.conversation:
                changes["partition"] = await self._retry(partial(self._place, start.conversation))
        except REFUSED as error:
            return _unreadable(f"Its conversation could not be found. {error}")
        trigger = (call.trigger or Trigger()).model_copy(update=changes)
        version = 2 if start.conversation else call.v
        return call.model_copy(
            update={"body": body, "deps": deps, "trigger": trigger, "v": version}
        )

    async def _place(self, conversation: str) -> int:
        topic = self._node.topics.input
        if self._partitions is None:  # If the topic is made anew, so is this partition's owner.
            if not (info := await describe_one(self._transport, topic)):
                raise MissingTopicsError([topic])
            self._partitions = info.partitions
        return await self._spreads.partition(topic, conversation, self._partitions)


def _unreadable(message: str, *causes: ErrorReport) -> ErrorReport:
    undecodable = FaultTypes.DELIVERY_UNDECODABLE
    return ErrorReport(error_type=undecodable, message=message, causes=list(causes))
