"""The checks that a worker repeats for as long as it serves."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from calfkit_core.exceptions import CalfkitError, MeshUnavailableError
from calfkit_worker.health import Harm, Problems, cause_of, names_of
from calfkit_worker.runtime.host import NodeHost
from calfkit_worker.runtime.hosted_node import Services
from calfkit_worker.services.topic_keeper import TopicKeeper
from calfkit_worker.tasks import Tasks, every
from calfkit_worker.triggers.forwarder import Forwarder
from calfkit_worker.upkeep.callees import Callees
from calfkit_worker.upkeep.gauges import Gauges
from calfkit_worker.upkeep.progress import GroupMember, check_progress

_INTERVAL = 5.0


@asynccontextmanager
async def routine_checks(
    services: Services,
    keepers: Sequence[TopicKeeper],
    hosts: Sequence[NodeHost],
    forwarders: Sequence[Forwarder],
    problems: Problems,
) -> AsyncIterator[None]:
    gauges = Gauges(services.transport, hosts, forwarders)
    members: list[GroupMember] = [*hosts, *forwarders]
    checks: list[Callable[[], Awaitable[None]]] = [
        *(keeper.check for keeper in keepers),
        *(partial(check_progress, member, problems) for member in members),
        Callees(services, hosts, problems).check,
        gauges.measure,
    ]
    work = f"A routine check on {names_of(host.hosted.node for host in hosts)}"

    async def make(check: Callable[[], Awaitable[None]]) -> None:
        try:
            await check()
        except MeshUnavailableError:
            raise
        except (CalfkitError, TimeoutError) as error:  # A new process would meet it too.
            problems.report(check, Harm.NONE, f"{work} fails. {cause_of(error)}")
        else:
            problems.clear(check)

    tasks = Tasks(problems.on_death(work))
    for check in checks:
        tasks.start(every(_INTERVAL, partial(make, check)))
    try:
        yield
    finally:
        await tasks.cancel()
        gauges.close()
