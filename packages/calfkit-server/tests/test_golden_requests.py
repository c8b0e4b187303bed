"""A request that is sent again after an upgrade finds its run, by the ids that a server derives.

`requests.v2.jsonl` holds the topics that these three requests left.
"""

import json
from pathlib import Path

import pytest

from calfkit import Worker
from harness.samples.golden import client_of, empty_client, in_topic, records_of
from harness.served import Server

GOLDEN = Path(__file__).parents[2] / "calfkit-worker/tests/formats/golden/requests.v2.jsonl"


async def send_all(server, retry=0):
    ada = server["ada"]
    rest = await server.start("ada", "One.", id="order-7", conversation="chat", wait=True)
    message = {"messageId": "m1", "role": "ROLE_USER", "parts": [{"text": "Two."}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    a2a = await ada.post("/a2a/desk", json=call, headers={"A2A-Version": "1.0"})
    openai = await ada.post(
        "/v1/chat/completions",
        content=b'{"model":"desk","messages":[{"role":"user","content":"Three."}]}',
        headers={"content-type": "application/json", "x-stainless-retry-count": str(retry)},
    )
    return rest, a2a.json()["result"]["task"], openai


def receipts_in(records):
    """An OpenAI request's run ends in a unique id, of which its digest is made too."""
    receipts = [
        (r["key"], json.loads(r["value"])) for r in in_topic(records, "calf.server.receipts")
    ]
    return [
        (key[:-36], value.get("stage")) if "chatcmpl" in key else (key, value | {"start_id": ""})
        for key, value in receipts
    ]


@pytest.fixture
def records():
    return list(map(json.loads, GOLDEN.read_text().splitlines()))


async def test_receipts_are_written_as_they_were(records, shop):
    async with empty_client() as client, Worker(client, shop.nodes), Server(client) as server:
        await send_all(server)
        assert receipts_in(records_of(client)) == receipts_in(records)


async def test_no_request_is_run_again(records, shop):
    async with client_of(records) as client, Worker(client, shop.nodes), Server(client) as server:
        rest, task, openai = await send_all(server, retry=1)
    assert rest["output"] == "You said: One."
    assert task["artifacts"][0]["parts"][0]["text"] == "You said: Two."
    assert openai.json()["error"]["code"] == "retry_uncertain"  # Its answer had been sent.
    assert shop.model.requests == []
