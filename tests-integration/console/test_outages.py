import pytest
from playwright.async_api import expect

from calfkit import Client
from console.tabs import MARKS, says, send, show, thread
from harness.brokers.tansu import TansuBroker
from harness.names import free_port
from harness.served import Server

pytestmark = MARKS


async def test_server_that_restarts_in_the_middle_of_a_stream_loses_no_word(desk, visit):
    port = free_port()
    async with Server(desk.client, port) as first:
        page = await visit("chat/support", url=first.url)
        answers = thread(page).locator(".answer")
        await send(page, "Narrate")
        await expect(answers).to_have_text("First half …")
    await expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
    desk.release.set()

    async with Server(desk.client, port):
        await expect(answers).to_have_text("First half … and the second half.")
        await expect(page.get_by_role("alert")).to_be_hidden()

    await send(page, "Find A-1")
    async with Server(desk.client, port):
        await expect(answers).to_have_text(["First half … and the second half.", "I found A-1."])


@pytest.fixture
def empty_broker(tmp_path):
    with TansuBroker(tmp_path) as broker:
        yield broker


async def test_empty_mesh_says_so_and_comes_back_after_its_broker(empty_broker, visit):
    async with Client.connect(empty_broker.address) as client, Server(client) as server:
        page = await visit(url=server.url)
        for view, text in {
            "mesh": "No worker is running",
            "approvals": "Nothing waits for a decision",
            "chat": "No agent is online",
            "deadletters": "No dead letters",
            "runs": "No runs yet",
        }.items():
            await show(page, view)
            await says(page, text)

        empty_broker.pause()
        await expect(page.get_by_role("alert")).to_contain_text("cannot reach its broker")
        await says(page, "No runs yet")
        await show(page, "deadletters")
        await expect(page.get_by_role("status", name="Loading")).to_be_visible()
        empty_broker.resume()
        await says(page, "No dead letters")
        await expect(page.get_by_role("alert")).to_be_hidden()
