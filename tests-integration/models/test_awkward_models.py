"""Agents on models that misbehave, through the real SDKs, whole and streamed.

The provider refuses what a real one would, so every run also checks the requests that it made.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated

import pytest
from pydantic import BaseModel, WithJsonSchema

from calfkit import FaultTypes, Handoff, NodeFaultError, StatelessAgent, Tools, agent_tool
from calfkit.models import FilePart
from calfkit.testing import MemoryMesh
from harness.provider import (
    API_KEY,
    APIS,
    BAD_KEY,
    HANG,
    TOO_LONG,
    Call,
    Failure,
    Provider,
    Reply,
    call,
)

pytestmark = pytest.mark.parametrize("api", APIS)
streamed_too = pytest.mark.parametrize("progress", [False, True], ids=["whole", "streamed"])


@agent_tool
async def add(a: int, b: int = 0) -> int:
    return a + b


@agent_tool
async def now() -> str:
    return "noon"


class Sum(BaseModel):
    total: int
    steps: dict[str, int] = {}


@pytest.fixture
def progress():
    return False


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider
    assert provider.rejected == []


@pytest.fixture
def run(provider, api, progress):
    async def run(script, *nodes, tools=(add, now), settings=(), history=None, **options):
        provider.script = script
        async with provider.client(api, **dict(settings)) as model:
            agent = StatelessAgent(
                "helper", model_client=model, tools=tools, **{"retry": None} | options
            )
            async with MemoryMesh(agent, add, now, *nodes) as client:
                gateway = client.agent("helper")
                return await gateway.execute("Go.", progress=progress, message_history=history)

    return run


@pytest.fixture
def fault_of(run):
    async def fault_of(*args, **options):
        with pytest.raises(NodeFaultError) as raised:
            await run(*args, **options)
        return raised.value.report

    return fault_of


@pytest.fixture
def website():
    """A server that lists what it is asked for in `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@streamed_too
async def test_a_tool_with_no_parameters_runs_on_empty_arguments(run, provider):
    await run([[Call("now", ""), Call("now", "null"), Call("now", "{}")], "Done."])
    assert provider.requests[-1].results == ["noon"] * 3


@streamed_too
async def test_no_call_id_mispairs_or_drops_a_call(run, provider):
    ids = [["call_0"], ["call_0"], ["twin", "twin"], ["", "functions.add:0", "x" * 300, "é /\n"]]
    numbers = iter(range(1, 9))
    turns = [[Call("add", {"a": (n := next(numbers)), "b": n}, i) for i in turn] for turn in ids]
    await run([*turns, "Done."])
    messages = provider.requests[-1].messages
    asked = {made.id: made.args["a"] for message in messages for made in message.calls}
    pairs = [(asked[message.call_id], message.text) for message in messages if message.call_id]
    assert pairs == [(n, str(2 * n)) for n in range(1, 9)]


@streamed_too
async def test_broken_calls_are_denied_and_replayed_as_valid_ones(run, provider):
    broken = [Call("add", raw) for raw in ('{"a": 1, "b":', "[1, 2]", '{"a": NaN}')]
    result = await run([[*broken, Call("multi tool.use", {})], call("add", a=1), "Done."])
    *denied, unknown, added = provider.requests[-1].results
    assert all("not valid" in text or "not a valid" in text for text in denied)
    assert ("no such tool" in unknown, added) == (True, "1")
    outcomes = [part.outcome for part in result.message_history[2].parts]
    assert outcomes == ["denied"] * 4


async def test_invalid_calls_for_ever_end_after_three_turns(fault_of, provider):
    report = await fault_of(lambda request: Call("add", '{"a":'))
    assert (report.error_type, len(provider.requests)) == (FaultTypes.AGENT_SELF_RETRY_EXHAUSTED, 3)


async def test_valid_calls_for_ever_end_at_the_turn_limit(fault_of, provider):
    report = await fault_of(lambda request: call("now"))
    assert (report.error_type, len(provider.requests)) == (FaultTypes.BUDGET_EXCEEDED, 100)


@streamed_too
async def test_an_empty_response_is_asked_for_again(run, provider):
    blanks = [Reply(""), Reply(), Reply("", [call("now")]), Reply(" \n"), Reply(reasoning="Hm.")]
    assert (await run([*blanks, "Done."])).output == "Done."
    assert provider.requests[-1].results == ["noon"]


@streamed_too
async def test_a_call_that_was_cut_off_is_never_run(run, provider):
    cut = [Reply(calls=[call("now"), Call("add", raw)], cut_off=True) for raw in ('{"a": 1', "")]
    closed_for_it = Reply(calls=[call("add", a=1)], cut_off=True)
    await run([*cut, closed_for_it, "Done."])
    results = provider.requests[-1].results
    assert ["cut off" in text or text for text in results] == ["noon", True, "noon", True, True]


async def test_thinking_until_the_token_limit_is_a_cut_off(fault_of):
    report = await fault_of([Reply(reasoning="Hm.", cut_off=True)])
    assert report.error_type == FaultTypes.MODEL_OUTPUT_CUT_OFF


@pytest.mark.parametrize("peer_api", APIS)
async def test_a_handoff_carries_no_ids_or_reasoning(run, provider, peer_api):
    script = [
        Reply("Adding.", [Call("add", {"a": 40, "b": 2}, "id_one")], reasoning="Private."),
        Reply(
            calls=[call("handoff_to_agent", name="peer", message="Yours.")], reasoning="Private."
        ),
        "It is 42.",
    ]
    async with provider.client(peer_api) as model:
        peer = StatelessAgent("peer", model_client=model)
        result = await run(script, peer, peers=[Handoff("peer")])
    assert (result.output, result.emitter_node_id) == ("It is 42.", "peer")
    _, own, foreign = provider.requests
    for line in "[helper] Adding.", "[helper called add] {", "[add returned to helper] 42":
        assert line in foreign.text
    assert "id_one" in json.dumps(own.body)
    assert [word for word in ("id_one", "Private", "sealed") if word in str(foreign.body)] == []


@pytest.mark.parametrize("earlier_api", APIS)
async def test_an_agent_whose_model_changed_reads_its_old_history(run, provider, api, earlier_api):
    provider.script = [Reply("Adding.", [call("add", a=3)], reasoning="Hm."), "Three."]
    async with provider.client(earlier_api) as model:
        agent = StatelessAgent("helper", model_client=model, tools=[add])
        async with MemoryMesh(agent, add) as client:
            history = (await client.agent("helper").execute("Add.")).message_history
    await run(["Done."], history=history)
    assert provider.requests[-1].results == ["3"]
    assert ("sealed" in str(provider.requests[-1].body)) == (api == earlier_api != "chat")


async def test_a_history_as_people_trim_it_makes_a_valid_request(run, provider):
    calls = [{"id": "a.1", "name": "add", "args": {"a": 1}}, {"id": "b", "name": "now"}]
    history = [
        {"role": "tool", "content": "Orphan.", "tool_call_id": "gone"},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "", "tool_call_id": "b"},
        {"role": "system", "content": "Use French."},
        {"role": "user", "content": " "},
    ]
    await run(["Oui."], history=history)
    [request] = provider.requests
    assert "Orphan." in request.text and "Use French." in request.text
    assert [text[:11] for text in request.results] == ["This call h", "(no output)"]


@streamed_too
@pytest.mark.parametrize(
    ("failure", "retryable"),
    [(Failure(429), True), (Failure(503, "Down, {key}."), True), (BAD_KEY, False)],
    ids=["429", "503", "401"],
)
async def test_an_http_error_is_a_fault_with_no_key(fault_of, provider, failure, retryable):
    settings = {"extra_headers": {"x-tenant": "tenant-5f1c"}}
    report = await fault_of(lambda request: failure, settings=settings)
    assert (report.error_type, report.retryable) == (FaultTypes.EXCEPTION, retryable)
    assert (report.exception.attrs["status_code"], len(provider.requests)) == (
        failure.status,
        1,
    )
    written = report.model_dump_json()
    assert [word for word in (API_KEY, "tenant-5f1c", "retry-after-ms") if word in written] == []


@streamed_too
@pytest.mark.parametrize(
    ("turn", "settings"),
    [(HANG, {"timeout": 0.05}), (HANG, {"request_timeout": 0.05}), (Reply("a b", drop=True), {})],
    ids=["timeout", "request-timeout", "dropped"],
)
async def test_a_provider_that_goes_silent_is_a_retryable_fault(fault_of, turn, settings):
    report = await fault_of(lambda request: turn, settings={"max_retries": 0, **settings})
    assert report.retryable
    assert API_KEY not in report.model_dump_json()


@streamed_too
async def test_a_context_length_error_has_its_own_type(fault_of):
    report = await fault_of([TOO_LONG])
    assert (report.error_type, report.retryable) == (
        FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED,
        False,
    )


@streamed_too
@pytest.mark.parametrize(
    ("shape", "arguments", "output"),
    [(Sum, {"total": 3}, '{"total":3,"steps":{}}'), (list[int], {"response": [3]}, "[3]")],
    ids=["object", "list"],
)
async def test_a_structured_answer_follows_tool_calls(run, provider, shape, arguments, output):
    script = [call("add", a=3), call("final_result", total="x"), Call("final_result", arguments)]
    assert (await run(script, final_output_type=shape)).output == output
    assert provider.requests[0].tools["final_result"]["schema"]["required"] == list(arguments)


async def test_every_provider_is_shown_the_same_results(run, provider):
    values = [None, " ", [], [""], [1, 2], {"a": None}]
    fetch = agent_tool(lambda index: values[index], name="fetch")
    await run([[call("fetch", index=i) for i in range(len(values))], "Done."], fetch, tools=[fetch])
    shown = ["(no output)", "(no output)", "[]", '[""]', "[1,2]", '{"a":null}']
    assert provider.requests[-1].results == shown


async def test_an_image_from_a_tool_is_sent_as_an_image(run, provider):
    chart = agent_tool(lambda: ["", FilePart("image/png", data=b"\x89PNG\xff\xff")], name="chart")
    await run([call("chart"), "Done."], chart, tools=[chart])
    request = provider.requests[-1]
    assert "iVBOR///" in json.dumps(request.body)
    assert "image" in request.text and "iVBOR" not in request.text


async def test_no_address_in_a_schema_or_a_result_is_fetched(run, provider, website):
    link = {"kind": "image-url", "url": website.url, "media_type": "image/png"}
    link |= {"force_download": "allow-local"}

    @agent_tool
    def fetch(query: Annotated[dict, WithJsonSchema({"$ref": f"{website.url}/schema"})]) -> dict:
        return link

    await run([call("fetch", query={}), "Done."], fetch, tools=[Tools("fetch")])
    assert json.loads(provider.requests[-1].results[0]) == link
    assert website.asked == []
