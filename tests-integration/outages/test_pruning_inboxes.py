"""`ck topics prune` waits for three renewals of a lease before it believes a client dead."""

from calfkit import Client
from calfkit_client.client import connection_of
from harness import unique
from harness.ck import Shell


async def test_prune_deletes_the_inbox_of_a_killed_client_and_no_other(
    tmp_path, kafka_broker, processes
):
    operator = Shell(tmp_path, kafka_broker.address)
    namespace = operator.env["CALFKIT_NAMESPACE"] = unique("shop")
    script = """
        import asyncio
        from calfkit import Client

        async def main():
            client = Client.connect()
            await client.attach("run")
            print(client.inbox_topic, "ready")
            await asyncio.Event().wait()

        asyncio.run(main())
    """
    killed = await processes.start(script, env=operator.env)
    killed.kill()
    abandoned = killed.output.split()[0]
    async with Client.connect(kafka_broker.address, namespace=namespace) as alive:
        await alive.attach("run")
        assert (await operator.ck("topics", "prune")).stdout == "0 topics deleted.\n"
        done = await operator.ck("topics", "prune", "--silent-for", "0.001")
        assert done.stdout == f"Deleted {abandoned}\n1 topic deleted.\n"
        found = await connection_of(alive).broker.describe([abandoned, alive.inbox_topic])
        assert list(found) == [alive.inbox_topic]
