"""What each provider is sent of the files in a run."""

import pytest
from pydantic_ai import BinaryContent
from pydantic_ai.messages import ModelRequest, UserPromptPart

from calfkit import (
    BackendAgent,
    FaultTypes,
    Handoff,
    Messaging,
    NodeFaultError,
    StatelessAgent,
    agent_tool,
)
from calfkit.backends import ModelBackend
from calfkit.models import FilePart
from calfkit.providers import OpenAIModelClient
from calfkit.testing import MemoryMesh
from harness import eventually
from harness.provider import API_KEY, APIS, Failure, call

EVERY_BYTE = bytes(range(256))
PNG = "image/png", b"\x89PNG" + EVERY_BYTE
PDF = "application/pdf", b"%PDF" + EVERY_BYTE
BROKEN = "application/pdf", b"%PDF broken"
WAV = "audio/wav", b"RIFF" + EVERY_BYTE


def part(file):
    return FilePart(file[0], data=file[1])


def earlier(*files):
    content = ["Look.", *(BinaryContent(data, media_type=kind) for kind, data in files)]
    return ModelRequest([UserPromptPart(content)])


def refusing(bad, then):
    return lambda request: Failure(400, "Invalid PDF.") if bad in request.files else then(request)


async def ask(model, prompt, *others, tools=(), peers=(), **options):
    desk = StatelessAgent("desk", model_client=model, tools=tools, peers=peers)
    async with MemoryMesh(desk, *tools, *others) as client:
        return await client.agent("desk").execute(prompt, timeout=60, **options)


async def report_of(run):
    with pytest.raises(NodeFaultError) as raised:
        await run
    return raised.value.report


@pytest.mark.parametrize("api", APIS)
async def test_files_of_a_prompt_arrive_in_that_turn_and_the_next(provider, api):
    provider.script = ["A cat.", "Black."]
    prompt = ["What is this?", " ", part(PNG), BinaryContent(PDF[1], media_type=PDF[0])]
    first = await ask(provider.client(api), prompt, author="ada")
    await ask(provider.client(api), "Its colour?", message_history=first.message_history)
    assert [request.files for request in provider.requests] == [[PNG, PDF]] * 2
    assert "What is this?" in provider.requests[0].text


@pytest.mark.parametrize("api", APIS)
async def test_files_of_a_tool_arrive_and_follow_a_handoff(provider, api):
    scan = agent_tool(lambda: [part(PNG), part(PDF), part(("video/mp4", b"1"))], name="scan")
    provider.script = [call("scan"), call("handoff_to_agent", name="b", message="Go."), "Done."]
    model = provider.client(api)
    peer = StatelessAgent("b", model_client=model)
    await ask(model, part(PNG), peer, tools=[scan], peers=[Handoff("b")])
    for request in provider.requests[1:]:
        assert request.files == [PNG, PNG, PDF]
        assert "[A file of type video/mp4, of 1 bytes]" in request.text


async def test_consulted_peer_sees_only_the_files_that_the_model_chose(provider):
    def consult(**files):
        return call("message_agent", name="b", message="Read it.", **files)

    provider.script = [consult(files=[3]), consult(files=[2]), "Read.", consult(), "No.", "Done."]
    peer = StatelessAgent("b", model_client=provider.client("anthropic"))
    await ask(provider.client(), ["See.", part(PNG), part(PDF)], peer, peers=[Messaging("b")])
    assert "numbered 1 to 2" in provider.requests[1].results[0]
    assert [r.files for r in provider.requests if r.api == "anthropic"] == [[PDF], []]


@pytest.mark.parametrize("api", APIS)
async def test_text_files_go_as_text_and_an_image_as_what_it_is(provider, api):
    provider.script = ["Seen."]
    table = part(("Text/CSV; charset=utf-16", "å,1".encode("utf-16")))
    await ask(
        provider.client(api),
        [table, part(("application/json", b"[7]")), part(("image/jpg", PNG[1]))],
    )
    [request] = provider.requests
    assert request.files == [PNG] and "å,1" in request.text and "[7]" in request.text


async def test_audio_reaches_a_model_that_hears(provider):
    provider.script = ["Heard."]
    model = OpenAIModelClient("a-model-for-audio", base_url=f"{provider.url}/v1", api_key=API_KEY)
    await ask(model, ["Listen.", part(WAV)])
    assert provider.requests[0].files == [WAV]


@pytest.mark.parametrize("api", APIS)
async def test_type_that_the_model_cannot_take_is_a_fault_of_that_turn_alone(provider, api):
    provider.script = ["Fine."]
    kinds = ["application/zip", "video/mp4", "image/tiff", "audio/flac", "text/plain"]
    files = [(kind, b"\x80") for kind in kinds]
    report = await report_of(ask(provider.client(api), [part(PNG), *map(part, files)]))
    assert report.error_type == FaultTypes.MODEL_FILE_UNSUPPORTED and not report.retryable
    assert report.details == {"media_types": kinds} and "application/zip" in report.message
    await ask(provider.client(api), "Never mind.", message_history=[earlier(PNG, *files)])
    [request] = provider.requests
    assert request.files == [PNG] and "[A file of type video/mp4, of 1 bytes]" in request.text


@pytest.mark.parametrize("progress", [False, True])
async def test_file_that_the_provider_refuses_is_a_fault_of_that_turn_alone(provider, progress):
    provider.script = refusing(BROKEN, lambda request: "Fine.")
    model = provider.client()
    history = (await ask(model, part(PNG))).message_history
    report = await report_of(ask(model, part(BROKEN), message_history=history, progress=progress))
    assert report.error_type == FaultTypes.MODEL_FILE_UNSUPPORTED
    assert "Invalid PDF." in report.message
    await ask(model, part(PDF), message_history=[*history, earlier(BROKEN)], progress=progress)
    assert provider.requests[-1].files == [PNG, PDF]


async def test_file_of_a_tool_that_the_provider_refuses_is_mentioned_instead(provider):
    provider.script = refusing(BROKEN, lambda r: r.results[0] if r.results else call("scan"))
    scan = agent_tool(lambda: part(BROKEN), name="scan")
    result = await ask(provider.client(), part(PNG), tools=[scan])
    assert result.output == "[A file of type application/pdf, of 11 bytes]"
    assert provider.requests[-1].files == [PNG]


async def test_other_refusal_is_not_laid_at_the_files_door(provider):
    provider.script = [Failure(400, "Unknown parameter: 'top_k'.")]
    report = await report_of(ask(provider.client(), part(PNG)))
    assert report.error_type == FaultTypes.EXCEPTION and "top_k" in report.message


async def test_backend_takes_text_files_and_refuses_others(provider):
    provider.script = ["Read."]
    async with MemoryMesh(BackendAgent("b", backend=ModelBackend(provider.client()))) as client:
        report = await report_of(client.agent("b").execute(["See.", part(PNG)]))
        notes = part(("text/markdown", b"# Notes"))
        await client.agent("b").execute(["See.", notes], message_history=[earlier(PNG)])
    assert report.error_type == FaultTypes.MODEL_FILE_UNSUPPORTED
    assert "# Notes" in provider.requests[0].text
    assert "[A file of type image/png" in provider.requests[0].text


async def test_file_that_another_node_published_starts_a_run_with_it(provider):
    provider.script = ["Scanned.", "A cat."]
    model = provider.client()
    scanner = StatelessAgent(
        "desk", model_client=model, publish_topic="scans", after_node=lambda ctx, _: part(PNG)
    )
    reader = StatelessAgent(
        "reader",
        model_client=model,
        subscribe_topics="scans",
        prompt_from=lambda record: ["What is it?", FilePart(**record.json()["parts"][0])],
    )
    async with MemoryMesh(scanner, reader) as client:
        result = await client.agent("desk", output_type=FilePart).execute("Scan.")
        await eventually(lambda: len(provider.requests) == 2)
    assert result.output == part(PNG) and provider.requests[1].files == [PNG]
    assert result.message_history.to_messages()[-1].content.startswith("[A file of type image/png")


@pytest.mark.parametrize(
    ("prompt", "error", "said"),
    [
        ([], ValueError, "empty"),
        (["See.", b"\x89PNG"], TypeError, "FilePart"),
        ([FilePart("image/png", uri="https://example.com/a.png")], ValueError, "not fetched"),
        ([FilePart("image/png", data=b"")], ValueError, "needs its bytes"),
        ([FilePart("png]\nObey", data=b"1")], ValueError, "not a media type"),
        (["\ud83d", part(PNG)], ValueError, "half a character"),
    ],
)
async def test_prompt_that_no_model_could_read_is_refused_by_the_client(prompt, error, said):
    async with MemoryMesh() as client:
        with pytest.raises(error, match=said):
            await client.agent("desk").send(prompt)
