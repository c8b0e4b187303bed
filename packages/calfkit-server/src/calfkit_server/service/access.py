"""All that one caller may do. Every route goes through this, so that none decides for itself."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from calfkit_client.connection import Connection
from calfkit_client.control.approvals import Approvals
from calfkit_client.control.completions import complete
from calfkit_client.control.directory import AgentInfo
from calfkit_client.index.history import RunHistory
from calfkit_client.index.run_info import RunStatus
from calfkit_client.index.search import RunFilter, cursor_after
from calfkit_client.runs.catalog import failed_run
from calfkit_client.runs.gateway import Conversation
from calfkit_client.runs.prompts import Prompt
from calfkit_client.runs.starts import RunOptions, deps_of, digest_of, start_of
from calfkit_core.content.history import HistoryItem
from calfkit_core.events import Allow, Deny
from calfkit_core.exceptions import ApprovalNotPendingError, ClientTimeoutError, NodeFaultError
from calfkit_core.formats.topics import agent_input
from calfkit_core.formats.wire import ConversationRef, Decision
from calfkit_core.ids import new_id
from calfkit_core.limits import CLOCK_SKEW
from calfkit_server.callers import Caller, Scope
from calfkit_server.errors import Refusal, checking_input, not_found
from calfkit_server.limits import BROKER_PATIENCE, MAX_ID_CHARS
from calfkit_server.service import starting
from calfkit_server.service.approvals import AlreadySettled, Settled, view_of
from calfkit_server.service.hub import Hub
from calfkit_server.service.reports import Trail
from calfkit_server.service.run import Run
from calfkit_server.service.transcripts import ChatMessage, messages_of
from calfkit_server.service.views import Approval, Viewer

_AGENT_PATIENCE = 30.0
_RUNS_AT_ONCE = 1000


class Access:
    """Ids go in and come out as the caller knows them."""

    def __init__(self, hub: Hub, caller: Caller) -> None:
        self.caller = caller
        self.scope = Scope(caller.id)
        self.viewer = Viewer(self.scope, caller.operator)
        self.hub = hub

    @property
    def connection(self) -> Connection:
        """The mesh, with no check of what this caller may see."""
        return self.hub.connection

    def require_operator(self) -> None:
        if not self.caller.operator:
            raise Refusal(403, "forbidden", "Only an operator may do this.")

    def require_agent(self, name: str) -> None:
        if not self.caller.may_call(name):
            raise not_found("agent", name)

    async def agents(self) -> list[AgentInfo]:
        online = await self.hub.agents()
        return [online[name] for name in sorted(online) if self.caller.may_call(name)]

    async def agent(self, name: str) -> AgentInfo:
        if found := self.caller.may_call(name) and (await self.hub.agents()).get(name):
            return found
        raise not_found("agent", name)

    async def start(
        self,
        agent: str,
        prompt: Prompt,
        *,
        id: str | None = None,
        id_prefix: str | None = None,
        conversation: str | None = None,
        history: Iterable[HistoryItem] | None = None,
        instructions: str | None = None,
        progress: bool = False,
    ) -> Run:
        """Return once the broker has the run. The same request with the same `id` joins it.

        With no `id`, a new one is made, which `ids_starting` finds by its `id_prefix`.
        """
        self.require_agent(agent)
        fresh = self._own("id", id_prefix + new_id()) if id_prefix else self.scope.new_id()
        run = fresh if id is None else self._own("id", id)
        turn_of = None if conversation is None else self._own("conversation", conversation)
        options = RunOptions(
            correlation_id=run,
            message_history=history,
            temp_instructions=instructions,
            progress=progress,
        )
        deps = deps_of(self.connection, self.caller.deps)
        with checking_input():
            ref = ConversationRef(id=turn_of) if turn_of else None
            call = start_of(self.connection, prompt, options, ref, deps)
        # A login's deps may change between a request and its retry, which is the same request.
        digest = digest_of(run, call.state, {}, ref) if id and call.state else None
        call = call.model_copy(update={"wants_state": None, "digest": digest})
        start = starting.start_new if id is None else starting.start_once
        if trail := await start(self.hub, agent, call):
            return Run(self.hub, self.viewer, trail)
        return await self.run(run)

    async def run(self, id: str) -> Run:
        """Find one of the caller's runs. An operator's `id` may also be any correlation id."""
        if found := await self.find(id):
            return found
        raise not_found("run", id)

    async def find(self, id: str) -> Run | None:
        for run in self.meanings(id):
            if trail := await self._find(run):
                return Run(self.hub, self.viewer, trail)
        return None

    async def own_runs(
        self,
        agent: str,
        conversation: str | None = None,
        *,
        status: RunStatus | None = None,
        at_once: int | None = None,
    ) -> AsyncIterator[Run]:
        """Give those that a worker has begun, the newest first, for `Run.standing`."""
        chats = () if conversation is None else (self._own("conversation", conversation),)
        with checking_input():
            wanted = RunFilter(
                agent=agent, conversations=chats, status=status, id_prefixes=(self.scope.prefix,)
            )
        await self.hub.approvals.sync()
        limit, cursor = at_once or _RUNS_AT_ONCE, None
        while True:
            found = await self.hub.find(wanted, limit, cursor, called=True)
            for history in found:
                yield Run(self.hub, self.viewer, Trail.of(history))
            if len(found) < limit:
                return
            cursor = cursor_after(found[-1])

    def meanings(self, id: str) -> list[str]:
        """Give what a run's or a conversation's id may be in the mesh, the caller's own first."""
        own = [self.scope.in_mesh(id)]
        return list(dict.fromkeys([*own, id] if self.caller.operator else own))

    async def ids_starting(self, prefix: str) -> list[tuple[str, float]]:
        """Give the caller's own ids that begin so, and when each was taken, the newest first."""
        found = await self.hub.receipts.starting_with(self._own("id", prefix))
        return [(self.scope.shown(run), at) for run, at in found]

    async def resume(self, id: str) -> Run:
        run = await self.run(id)
        self.require_agent(run.agent)
        only = run.agent if self.scope.owns(run.correlation_id) else None
        return await self.resume_found(await failed_run(self.connection, run.correlation_id, only))

    async def resume_found(self, failed: RunHistory) -> Run:
        return Run(self.hub, self.viewer, await starting.resume(self.hub, failed))

    async def history(self, agent: str, id: str, *, in_mesh: bool = False) -> list[ChatMessage]:
        """With `in_mesh`, an operator names anyone's conversation as the mesh does."""
        conversation = await self._conversation(agent, id, in_mesh)
        try:
            found = await conversation.history(timeout=_AGENT_PATIENCE)
        except ClientTimeoutError:
            raise Refusal(
                503, "agent_unavailable", "The agent does not answer. Try again."
            ) from None
        return messages_of(found, self.caller.operator)

    async def erase(self, agent: str, id: str, *, in_mesh: bool = False) -> bool:
        """Return whether it is done. If not, it will be once the turns before it have ended."""
        conversation = await self._conversation(agent, id, in_mesh)
        try:
            await conversation.erase(timeout=BROKER_PATIENCE)
        except ClientTimeoutError:
            return False
        return True

    async def complete(self, token: str, result: Any, fault: NodeFaultError | None) -> None:
        """The token is the authority, so any login may use one."""
        await self.hub.check_broker()
        with checking_input():
            await complete(self.connection, token, result, fault)

    async def approvals(self, limit: int | None = None) -> list[Approval]:
        self.require_operator()
        await self.hub.approvals.sync()
        return [view_of(row, self.scope) for row in self.hub.approvals.pending()[:limit]]

    async def approval(self, id: str) -> Approval | Settled:
        self.require_operator()
        id, board = id.strip().lower(), self.hub.approvals
        await board.sync()
        row = self.connection.approvals.request(id)
        if row and row in board.pending(row.correlation_id):
            return view_of(row, self.scope)
        if id in board.settled:
            return board.settled[id]
        raise not_found("approval", id)

    async def resolve(
        self, id: str, decision: Allow | Deny, args: Mapping[str, Any] | None = None
    ) -> Settled:
        """Raises a 409 that says who decided, unless this decision is the first."""
        self.require_operator()
        await self.hub.approvals.sync()
        try:
            async with asyncio.timeout(BROKER_PATIENCE):
                with checking_input():
                    approvals = Approvals(self.hub.connections)
                    await approvals.resolve(id, decision, by=self.caller.id, args=args)
        except ApprovalNotPendingError:
            if not isinstance(first := await self.approval(id), Settled):
                raise not_found("approval", id) from None
            raise AlreadySettled(first) from None
        unseen = Decision.of(decision, by=self.caller.id, args=args)
        return self.hub.approvals.settled.get(id.strip().lower()) or Settled.of(id, unseen)

    def _own(self, what: str, given: str) -> str:
        if not (given.strip() and len(given) <= MAX_ID_CHARS and given.isprintable()):
            rule = f"Use 1 to {MAX_ID_CHARS} printable characters."
            raise Refusal(422, "invalid", f"{given!r:.80} is not a valid {what}. {rule}")
        return self.scope.in_mesh(given)

    async def _find(self, run: str) -> Trail | None:
        found, receipts = await self.hub.histories(run), await self.hub.receipts.of(run)
        sent = [receipt for receipt in receipts if receipt.is_sent]
        if self.scope.owns(run):
            found = list(filter(self.hub.was_called, found))
        if sent and not sent[0].attempt:
            # An id is free again once its receipts have gone, which is before the index forgets it.
            taken_at = sent[0].at - CLOCK_SKEW
            found = [old for old in found if not old.last.end or old.last.timing.latest > taken_at]
        if history := found[-1] if found else None:
            sent = [receipt for receipt in sent if receipt.agent == history.start.agent]
        latest = max(sent, key=lambda receipt: receipt.attempt or 0, default=None)
        if latest and not (history and (history.last.attempt or 0) >= (latest.attempt or 0)):
            return Trail.sent(run, latest, history.start.at if history else receipts[0].at)
        return Trail.of(history) if history else None

    async def _conversation(self, agent: str, id: str, in_mesh: bool) -> Conversation[str]:
        if in_mesh:
            self.require_operator()
        await self.agent(agent)
        with checking_input():
            id = id if in_mesh else self._own("conversation", id)
            return Conversation(self.hub.connections, agent, agent_input(agent), str, id)
