"""Those who start, retry, cancel and approve runs, through two real clients, and raise tickets."""

import asyncio
from contextlib import suppress
from functools import partial

from calfkit import Allow, Deny, MeshUnavailableError, NodeFaultError, RunNotResumableError
from calfkit_client.broker.transport import TopicSpec
from calfkit_core.exceptions import ApprovalNotPendingError
from calfkit_core.formats.topics import APPROVALS
from calfkit_core.ids import derive_id
from simulation.ledger import Run
from simulation.network import Host
from simulation.nodes import TICKETS


async def insist(operation):
    while True:
        with suppress(MeshUnavailableError):
            return await operation()
        await asyncio.sleep(0.2)


class Callers:
    def __init__(self, world):
        self.tasks = []
        self._resolved = []
        self._world, self._random, self._ledger = world, world.random, world.ledger
        self._host = Host(world, "caller")
        self._clients = [world.client(self._host, inbox_topic=f"inbox{n}") for n in range(2)]
        for number in range(self._random.randint(1, 3)):
            self._spawn(self._run(f"run{number}"))
        for _ in range(self._random.randint(2, 4) * world.has_tickets):
            self._spawn(self._raise_ticket())
        self._host.spawn(self._keep_approving())

    def _spawn(self, work):
        self.tasks.append(self._host.spawn(work))

    async def _pause(self, *longest):
        await asyncio.sleep(self._random.uniform(0, self._random.choice(longest)))

    async def _run(self, name):
        chance = self._random
        deadline = chance.uniform(0.5, 20) if chance.random() < 0.2 else None
        run = self._ledger.runs[name] = Run(deadline, chance.random() < 0.25, chance.random() < 0.6)
        run.delay = chance.uniform(0, 12) if chance.random() < 0.2 else None
        agent = chance.choice(["desk", "desk", "router"])
        await self._pause(1, 8)
        if run.will_cancel:
            self._spawn(self._cancel(name))
        if chance.random() < 0.25:
            self._spawn(self._follow(chance.choice(self._clients), agent, name, retry=True))
        await self._follow(self._clients[0], agent, name, retry=False)
        await self._resume_if_failed(name)

    async def _resume_if_failed(self, name):
        run, chance = self._ledger.runs[name], self._random
        for _ in range(2):
            if run.outcome is None or run.outcome[0] == "ok" or chance.random() < 0.2:
                return
            await self._pause(0.01, 1, 10)
            for call in self._ledger.calls.values():
                if call.run == name:
                    self._fix(call)
            run.is_resumed = True
            clients = self._clients[: chance.randint(1, 2)]
            await asyncio.gather(*(self._resume(client, name) for client in clients))

    def _fix(self, call):
        """A resume has no deadline, so nothing may go on waiting for ever."""
        if call.fate == "hang" or (call.fate != "flake" and self._random.random() < 0.7):
            call.fate = None
        self.answer_unless_hung(call)
        if call.asks == "in vain":
            call.asks = "patiently"

    def answer_unless_hung(self, call):
        """Have one client or both answer a deferred call, perhaps before its tool has raised."""
        if call.token and call.fate != "hang":
            result = call.results[call.fates_met.index("defer")]
            for client in self._clients[: self._random.randint(1, 2)]:
                self._spawn(self._complete(client, call.token, result))

    async def _complete(self, client, token, result):
        await self._pause(0.02, 4, 10)
        await insist(lambda: client.complete(token, result))

    async def _resume(self, client, name):
        try:
            handle = await insist(lambda: client.runs.resume(name))
        except RunNotResumableError:
            return self._world.note("resume refused", name)
        self._world.note("resume", name)
        with suppress(NodeFaultError, RunNotResumableError, MeshUnavailableError):
            await handle.result()
        return None

    async def _raise_ticket(self):
        """Write a record as some other system would. Its run is named after its place."""
        broker = self._world.broker
        await self._pause(1, 15)
        broker.create(TopicSpec(TICKETS, 2, 1, {}))
        number = self._random.choice([0, 0, 0, -1])
        partition, key = broker.partitions(TICKETS)[number], b"customer %d" % number
        offset = broker.append(partition, key, b"Help.")
        name = derive_id("triage", derive_id(*partition, offset, int(broker.now() * 1000)))
        earlier = [run for run in self._ledger.runs.values() if run.key == key]
        self._ledger.seen["waited for its key"] += not all(run.outcomes for run in earlier)
        recovers = self._random.random() < 0.6
        self._ledger.runs[name] = Run(None, False, recovers, key=key, follows=earlier)
        self._world.note("trigger", name)

    async def _follow(self, client, agent, name, *, retry):
        run, gateway = self._ledger.runs[name], client.agent(agent)
        if retry:
            await self._pause(0.1, 5, 20)
        start = partial(gateway.start, "Help.", correlation_id=name, delay=run.delay)
        handle = await insist(partial(start, deadline=run.deadline))
        while True:
            try:
                outcome = "ok", (await handle.result()).output
            except MeshUnavailableError:
                handle = await insist(start)
                continue
            except NodeFaultError as error:
                outcome = "fault", error.report.error_type
                if error.report.origin_node_id is None:
                    return self._ledger.check(run.deadline, "right outcome", error.report)
            return self._ledger.check(
                outcome in run.outcomes.values(), "one outcome", f"{name}: {outcome}"
            )

    async def _cancel(self, name):
        run = self._ledger.runs[name]
        at_the_latest = self._random.uniform(0, self._random.choice([0.05, 5, 60, 60]))
        with suppress(TimeoutError):
            async with asyncio.timeout(at_the_latest):
                await run.reply_is_due.wait()
        run.cancel_asked = True
        self._world.trace("CANCEL", name)
        await insist(lambda: self._clients[1].cancel(name))

    async def _keep_approving(self):
        noticed, read, is_passing_over = set(), 0, False
        while True:
            await asyncio.sleep(1)
            log = self._world.broker.logs.get((APPROVALS, 0))
            if log is None or (log.end == read and not (is_passing_over or self._resolved)):
                continue  # Polling an unchanged table would only slow the simulation.
            read, is_passing_over = log.end, False
            noticed -= set(self._resolved)
            self._resolved.clear()
            listed = await insist(self._clients[0].approvals.list)
            noticed &= {pending.id for pending in listed}  # A resume lists one again.
            for pending in listed:
                call = self._ledger.calls[name := pending.request.detail["args"]["call"]]
                is_passing_over |= call.asks == "in vain"
                if pending.id not in noticed and call.asks != "in vain":
                    noticed.add(pending.id)
                    for client in self._clients[: self._random.randint(1, 2)]:
                        self._spawn(self._resolve(client, pending.id, name))

    async def _resolve(self, client, approval_id, name):
        call = self._ledger.calls[name]
        verdict = self._random.choice(["allow", "allow", "deny"])
        decision = Allow() if verdict == "allow" else Deny("No.")
        args = {"call": name, "amount": 80} if call.is_edited and verdict == "allow" else None
        if call.approval_expires and self._random.random() < 0.4:
            await asyncio.sleep(self._world.around(call.approval_expires - self._world.now()))
        else:
            await self._pause(0.02, 4, 10)
        try:
            await insist(lambda: client.approvals.resolve(approval_id, decision, args=args))
        except ApprovalNotPendingError:
            self._ledger.seen["decision too late"] += 1
        else:
            self._world.trace("RESOLVED", approval_id, verdict)
            stands = call.verdict == verdict
            self._ledger.check(stands, "first decision wins", f"{verdict} of {approval_id}")
        self._resolved.append(approval_id)
