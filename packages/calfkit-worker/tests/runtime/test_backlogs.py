"""Many runs, and a provider that takes only so many requests a minute."""

import pytest
from pydantic_ai.exceptions import ModelHTTPError

from calfkit import Retry, Worker
from harness.control import output_of


@pytest.fixture
def rationed(broker, scripted):
    """An agent whose provider serves four requests, and then none for a minute."""

    def make(**options):
        served = []

        def respond(request):
            now = broker.now()
            if len(served) >= 4 and (wait := served[-4] + 60 - now) > 0:
                return ModelHTTPError(429, "scripted", headers={"retry-after": str(int(wait) + 2)})
            served.append(now)
            return "Served."

        return scripted("desk", respond, **options)

    return make


async def serve(broker, client, agent, runs):
    handles = [await client.agent("desk").start("Go.") for _ in range(runs)]
    async with Worker(client, [agent], max_workers=2):
        await broker.clock.advance(runs * 20, 1)
        assert [await output_of(handle) for handle in handles] == ["Served."] * runs


async def test_a_backlog_is_not_written_down_again_at_each_pause(broker, client, rationed):
    await serve(broker, client, rationed(retry=Retry(give_up_after=None)), 80)
    journal = broker.logs["calf.journal.desk", 0].records
    assert sum(b'"kind":"entry"' in (record.value or b"") for record in journal) < 5 * 80


async def test_a_backlog_that_moves_is_not_given_up(broker, client, rationed):
    await serve(broker, client, rationed(retry=Retry(give_up_after=200)), 40)
