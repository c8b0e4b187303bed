"""A client that either release can run. It does one thing, and prints what came of it."""

import asyncio
import json
import sys

from calfkit import Allow, Client, Deny, NodeFaultError

SETTINGS = json.loads(sys.argv[1])


async def start(client, run, deadline=None):
    desk = client.agent(f"desk_{SETTINGS['suffix']}")
    return await desk.start(f"#{run}.", correlation_id=run, deps={"run": run}, deadline=deadline)


async def outcome(handle):
    try:
        result = await handle.result()
    except NodeFaultError as error:
        return error.report.error_type
    assert len(result.message_history) > 1
    return result.output


async def send(client, run, deadline=None):
    await start(client, run, deadline)


async def execute(client, run):
    return await outcome(await start(client, run))


async def attach(client, run):
    return await outcome(await client.attach(run))


async def cancel(client, run):
    await client.cancel(run)


async def pending(client, run, place):
    while True:
        for approval in await client.approvals.list():
            if (approval.correlation_id, approval.request.detail["args"]["place"]) == (run, place):
                return {"id": approval.id, "args": approval.request.detail["args"]}
        await asyncio.sleep(0.5)


async def allow(client, run, place):
    approval = await pending(client, run, place)
    await client.approvals.resolve(approval["id"], Allow())
    return approval


async def deny(client, run, place):
    await client.approvals.resolve((await pending(client, run, place))["id"], Deny("No."))


async def waiting(client):
    return [approval.correlation_id for approval in await client.approvals.list()]


async def main(jobs):
    async with Client.connect(SETTINGS["address"], inbox_topic=SETTINGS["inbox"]) as client:
        results = await asyncio.gather(*(globals()[verb](client, *args) for verb, *args in jobs))
    print("results:", json.dumps(results))


asyncio.run(main(json.loads(sys.argv[2])))
