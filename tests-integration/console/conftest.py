"""One broker, mesh, server and browser for all these tests. Each test has its own tabs."""

from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from console.desk import Desk
from console.tabs import opened_tab
from harness.brokers.tansu import TansuBroker
from harness.served import Server
from harness.web.browser import chromium

shared = pytest_asyncio.fixture(scope="package", loop_scope="session")
each_test = pytest_asyncio.fixture(loop_scope="session")


@pytest.fixture(scope="package")
def address(tmp_path_factory):
    with TansuBroker(tmp_path_factory.mktemp("console")) as broker:
        yield broker.address


@shared
async def browser():
    async with chromium() as browser:
        yield browser


@shared
async def shared_desk(address):
    async with Desk().serving(address) as desk:
        yield desk


@shared
async def server(shared_desk):
    async with Server(shared_desk.client) as server:
        yield server


@each_test
async def desk(shared_desk):
    yield shared_desk
    shared_desk.is_carrier_up = False
    shared_desk.refunds.clear()
    shared_desk.release.clear()
    for approval in await shared_desk.client.approvals.list():
        await shared_desk.client.cancel(approval.correlation_id)


@each_test
async def visit(browser, server, desk):
    """Opens the console in a browser profile of its own, by a login's link."""
    async with AsyncExitStack() as tabs:

        async def visit(view=None, login="olga", url=server.url, **options):
            return await tabs.enter_async_context(opened_tab(browser, url, login, view, **options))

        yield visit
