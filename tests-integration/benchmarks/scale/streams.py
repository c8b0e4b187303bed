"""What open streams cost a server. Each follows a run of its own, which waits for approval."""

import asyncio
import resource

import psutil

from benchmarks.figures import show_columns
from benchmarks.load import megabytes, repeat
from benchmarks.served import served
from calfkit import Allow

FEW, MANY = 20, 2000


def connections(pid, broker):
    port = int(broker.address.rpartition(":")[2])
    return sum(each.raddr[1:] == (port,) for each in psutil.Process(pid).net_connections())


async def measure(rig):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    streams, columns = {}, {}
    async with rig.mesh(rig.kafka, apart=True) as mesh, served(rig, mesh) as server:

        async def open_one():
            run = await server.start("rounds=1", progress=False)
            events = streams[run["correlation_id"]] = server.events(run)
            while await anext(events) != "waiting":
                pass

        await mesh.start("both", parks=True)
        for count in FEW, rig.size(MANY, 100):
            await repeat(open_one, count - len(streams), 16)
            await asyncio.sleep(1)
            columns[f"{count:,} open"] = {
                "The server's memory": f"{megabytes(server.pid):.0f} MB",
                "Its connections to the broker": connections(server.pid, rig.kafka),
            }
        for approval in (await mesh.client.approvals.list())[::FEW]:
            await mesh.client.approvals.resolve(approval.id, Allow())
            assert [event async for event in streams[approval.correlation_id]][-1] == "completed"
        for events in streams.values():
            await events.aclose()
    show_columns("`streams`", columns)
