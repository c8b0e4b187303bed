"""OpenAI's own SDK, with each agent as a model."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from calfkit import Agent, FaultTypes, Messaging
from calfkit.models import FilePart, TextPart
from calfkit.testing import MemoryMesh
from harness.provider import TOO_LONG, Provider, Reply, call
from harness.served import Label, Server

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PDF = b"%PDF-1.7 \xfb\xff\xfe"
FUNCTION = {"name": "lookup", "parameters": {"type": "object"}}


def user(content):
    return {"role": "user", "content": content}


def data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


async def ask(client, *messages, model="desk", **fields):
    messages = [user(message) if isinstance(message, str) else message for message in messages]
    return await client.chat.completions.create(model=model, messages=messages, **fields)


@pytest.fixture
def writer(sdk):
    """Serves an agent whose model is behind a provider's real client."""

    @asynccontextmanager
    async def serve(*script):
        with Provider(script) as provider:
            async with provider.client() as model:
                agent = Agent("writer", model_client=model, peers=[Messaging("peer")])
                nodes = agent, Agent("peer", model_client=model)
                async with MemoryMesh(*nodes) as client, Server(client) as server:
                    yield sdk(server), provider

    return serve


async def test_the_models_are_the_agents_that_a_login_may_call(served, sdk):
    ada, bob = sdk(served), sdk(served, "bob")
    assert [model.id async for model in ada.models.list()] == ["desk", "labeller"]
    assert [model.id async for model in bob.models.list()] == ["desk"]
    assert (await bob.models.retrieve("desk")).description == "Answers customers."
    for refused in bob.models.retrieve("labeller"), ask(bob, "Hi", model="labeller"):
        with pytest.raises(openai.NotFoundError) as error:
            await refused
        assert error.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError, match="login is missing or wrong"):
        await ask(sdk(served, "wrong"), "Hi")


async def test_a_completion_is_a_run_with_its_tools_and_the_login_s_deps(served, shop, sdk):
    completion = await ask(sdk(served), "track it")
    ChatCompletion.model_validate(completion.to_dict())
    [choice] = completion.choices
    assert (choice.message.content, choice.finish_reason) == ("It is done.", "stop")
    assert shop.calls == [("track", {"customer": "secret-deps-of-ada"})]
    assert "secret" not in completion.to_json()
    run = await served.run_when("ada", completion.id, "completed")
    assert completion.usage.total_tokens == run["usage"]["total_tokens"] > 0
    assert completion._request_id == completion.id


async def test_a_stream_gives_text_as_it_is_written_and_usage_last(served, shop, sdk):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks, text = [], ""
    async for chunk in await ask(sdk(served), "hold it", **options):
        chunks.append(ChatCompletionChunk.model_validate(chunk.to_dict()))
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        if text == "One moment.":
            shop.release.set()
    assert text == "One moment.\n\nIt is done."
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-2].choices[0].finish_reason == "stop"
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens > 0
    assert not any(chunk.usage for chunk in chunks[:-1])
    assert not any("secret" in chunk.to_json() for chunk in chunks)


async def test_a_typed_output_is_json_plain_and_streamed(served, sdk):
    client = sdk(served)
    async with client.chat.completions.stream(model="labeller", messages=[user("Hi")]) as stream:
        streamed = await stream.get_final_completion()
    assert streamed.usage is None
    for completion in streamed, await ask(client, "Hi", model="labeller"):
        label = Label.model_validate_json(completion.choices[0].message.content)
        assert label == Label(topic="refunds", urgency=7)


async def test_earlier_messages_are_the_history_and_system_ones_instructions(served, shop, sdk):
    client = sdk(served)
    answer = (await ask(client, "I am Ada.")).choices[0].message
    await ask(
        client,
        {"role": "system", "content": "Be brief."},
        "I am Ada.",
        answer,
        {"role": "assistant", "content": ""},
        {"role": "developer", "content": [{"type": "text", "text": "Use French."}]},
        "Who am I?",
    )
    request = shop.model.requests[-1]
    assert request.instructions.endswith("Be brief.\n\nUse French.")
    assert [(message.role, message.content) for message in request.messages] == [
        ("user", "I am Ada."),
        ("assistant", "You said: I am Ada."),
        ("user", "Who am I?"),
    ]


async def test_a_stored_conversation_is_its_caller_s_own(served, replica, shop, sdk):
    chat = {"extra_body": {"conversation": "one"}}
    await ask(sdk(served), "I am Ada.", **chat)
    await ask(sdk(replica), "Who am I?", **chat)
    await ask(sdk(served, "bob"), "And I?", **chat)
    assert [len(request.messages) for request in shop.model.requests] == [1, 3, 1]
    with pytest.raises(openai.BadRequestError, match="keeps its own history"):
        await ask(sdk(served), "I am Ada.", "Who am I?", **chat)


async def test_images_and_files_reach_the_model_from_the_prompt_and_the_history(writer):
    image = {"type": "image_url", "image_url": {"url": data_url("image/png", PNG)}}
    pdf = {"type": "file", "file": {"file_data": data_url("application/pdf", PDF)}}
    note = {"file_data": base64.b64encode(b"A note.").decode(), "filename": "note.txt"}
    async with writer("A lamp.") as (client, provider):
        completion = await ask(
            client,
            user([pdf]),
            user([{"type": "text", "text": "What is it?"}, image, {"type": "file", "file": note}]),
            model="writer",
        )
    assert completion.choices[0].message.content == "A lamp."
    sent = json.dumps(provider.requests[0].body)
    assert data_url("image/png", PNG) in sent and data_url("application/pdf", PDF) in sent
    assert "A note." in sent


async def test_an_output_s_files_come_beside_its_text(sdk, shop):
    desk = shop.nodes[0]
    desk.after_node(lambda ctx, output: [TextPart("Here."), FilePart("image/png", data=PNG)])
    async with MemoryMesh(*shop.nodes) as client, Server(client) as server:
        plain = (await ask(sdk(server), "Hi")).choices[0].message
        deltas = [c.choices[0].delta async for c in await ask(sdk(server), "Hi", stream=True)]
    assert plain.content == "Here."
    assert base64.b64decode(plain.files[0]["data"]) == PNG
    assert deltas[-2].files[0]["data"] == plain.files[0]["data"]


@pytest.mark.parametrize("stream", [False, True])
async def test_half_an_answer_and_a_refusal_finish_as_openai_s_do(writer, stream):
    async def finish(client):
        reply = await ask(client, "Hi", model="writer", stream=stream)
        choices = [c.choices[0] async for c in reply] if stream else reply.choices
        said = [choice.delta if stream else choice.message for choice in choices]
        text = "".join(each.content or "" for each in said)
        return text, any(each.refusal for each in said), choices[-1].finish_reason

    async with writer(Reply("Half", cut_off=True), Reply(refusal="No."), TOO_LONG) as (client, _):
        assert await finish(client) == ("Half", False, "length")
        assert await finish(client) == ("", True, "content_filter")
        with pytest.raises(openai.APIError) as error:
            await finish(client)
    assert error.value.code == "context_length_exceeded"


async def test_half_an_answer_of_a_consulted_peer_is_not_the_caller_s(writer):
    script = call("message_agent", name="peer", message="Help."), Reply("secret", cut_off=True)
    async with writer(*script) as (client, _):
        with pytest.raises(openai.APIStatusError) as error:
            await ask(client, "Hi", model="writer")
    assert error.value.code == FaultTypes.MODEL_OUTPUT_CUT_OFF
    assert "secret" not in error.value.response.text


async def test_a_run_that_needs_an_approval_waits_for_an_operator(served, shop, sdk):
    asking = asyncio.create_task(ask(sdk(served), "refund it"))
    approval = await served.approval()
    assert not asking.done()
    await served["olga"].post(f"/api/approvals/{approval['id']}", json={"decision": "allow"})
    assert (await asking).choices[0].message.content == "It is done."


HINTS = {
    "temperature": 0.7,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "seed": 1,
    "user": "u",
    "safety_identifier": "u",
    "metadata": {"a": "b"},
    "service_tier": "auto",
    "reasoning_effort": "low",
    "verbosity": "low",
    "parallel_tool_calls": False,
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {},
    "prediction": {"type": "content", "content": "Hi"},
}
PROMISES = {
    "n": 2,
    "stop": "\n",
    "max_tokens": 9,
    "max_completion_tokens": 9,
    "store": True,
    "logprobs": True,
    "top_logprobs": 2,
    "logit_bias": {"1": 1},
    "modalities": ["audio"],
    "functions": [FUNCTION],
    "function_call": {"name": "lookup"},
    "tool_choice": "required",
    "tools": [{"type": "function", "function": FUNCTION}],
    "audio": {"voice": "ash", "format": "wav"},
    "moderation": {"model": "strict"},
    "response_format": {"type": "json_object"},
    "web_search_options": {},
}


async def test_every_field_of_the_sdk_is_honoured_named_as_unused_or_refused(served, shop, sdk):
    known = {*HINTS, *PROMISES, "model", "messages", "stream_options"}
    assert CompletionCreateParamsBase.__annotations__.keys() == known
    client = sdk(served)
    for name, value in (PROMISES | {"deps": {"customer": 1}}).items():
        with pytest.raises(openai.BadRequestError) as error:
            await ask(client, "Hi", extra_body={name: value})
        assert (error.value.param, error.value.code) == (name, "unsupported_parameter")
    assert shop.model.requests == []

    harmless = {"n": 1, "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    reply = await client.chat.completions.with_raw_response.create(
        model="desk", messages=[user("Hi")], max_tokens=None, **HINTS, **harmless
    )
    assert reply.headers["x-calfkit-unused"].split(", ") == sorted(HINTS)


async def test_messages_that_cannot_be_honoured_are_refused(served, shop, sdk):
    def image(url):
        return [{"type": "image_url", "image_url": {"url": url}}]

    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": FUNCTION}]}
    for why, *messages in [
        ("at least 1 item",),
        ("must end with", {"role": "system", "content": "Be brief."}),
        ("must end with", "Hi", {"role": "assistant", "content": "Well,"}),
        ("must end with", " "),
        ("its own tools", called, "Hi"),
        ("its own tools", {"role": "tool", "tool_call_id": "1", "content": "Paid."}, "Hi"),
        ("fetches nothing", user(image(f"{served.url}/lamp.png"))),
        ("fetches nothing", user(image(f"{served.url}/lamp.png")), "Hi"),
        ("not base64", user(image("data:image/png;base64,@@"))),
        ("not a media type", user(image("data:png;base64,AAAA")), "Hi"),
        ("keeps no uploads", user([{"type": "file", "file": {"file_id": "file-1"}}])),
        ("type is not known", user([{"type": "file", "file": {"file_data": "AAAA"}}])),
        ("Only a user", {"role": "system", "content": image(data_url("image/png", PNG))}, "Hi"),
        ("video_url", user([{"type": "video_url"}])),
    ]:
        with pytest.raises(openai.BadRequestError, match=why) as error:
            await ask(sdk(served), *messages)
        assert error.value.type == "invalid_request_error"
    assert shop.model.requests == []
