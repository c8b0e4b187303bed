"""Ollama serving a real model. It is too small to be right, so these check the wire alone."""

import asyncio
import subprocess

import pytest

from calfkit import (
    BackendAgent,
    Client,
    FaultTypes,
    NodeFaultError,
    OpenAIModelClient,
    StatelessAgent,
    Worker,
)
from calfkit.backends import OllamaBackend
from calfkit.events import ErrorEvent, Message, TextChunk, ToolCallSpec, ToolSpec
from calfkit.testing import MemoryMesh
from harness import unique
from harness.isolation import clean_environment
from harness.names import free_port
from harness.processes import Processes

pytestmark = pytest.mark.timeout(900)
MODEL = "smollm2"
QUESTION = "What is the capital of France?"
BRIEF = {"temperature": 0, "max_tokens": 24}
MODELFILE = '''
FROM {weights}
TEMPLATE """{{{{ if .Tools }}}}<|im_start|>system
Tools: {{{{ .Tools }}}}<|im_end|>
{{{{ end }}}}{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
PARAMETER num_thread 1
'''


@pytest.fixture(scope="module")
def ollama(install, offline, tmp_path_factory):
    """The server's URL."""
    program = install.conda("ollama=0.24.0=cpu*") / "ollama"
    weights = install.model("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = tmp_path_factory.mktemp("ollama")
    (folder / "Modelfile").write_text(MODELFILE.format(weights=weights))
    env = offline | {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_NO_CLOUD": "1"}
    with Processes(folder) as processes:
        server = processes.spawn(program, "serve", env=env)
        asyncio.run(server.wait_for("Listening on"))
        create = [program, "create", MODEL]
        subprocess.run(create, cwd=folder, env=clean_environment(folder) | env, check=True)
        yield f"http://{env['OLLAMA_HOST']}"


async def chat(url, messages, name=MODEL, **extras):
    async with OllamaBackend(name, base_url=url, **BRIEF) as backend:
        return [event async for event in backend.chat(messages, **extras)]


async def test_answer_streams_with_its_usage(ollama):
    *chunks, end = await chat(ollama, [Message("user", QUESTION)])
    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == end.text
    assert "Paris" in end.text
    assert end.usage.total_tokens == end.usage.input_tokens + end.usage.output_tokens


async def test_max_tokens_cuts_the_answer_off(ollama):
    *_, end = await chat(ollama, [Message("user", QUESTION)], options={"max_tokens": 3})
    assert (end.stop_reason, end.usage.output_tokens) == ("max_tokens", 3)


@pytest.mark.parametrize("progress", [False, True], ids=["whole", "streamed"])
async def test_openai_clients_token_limit_holds_and_faults_the_run(ollama, progress):
    model = OpenAIModelClient(MODEL, base_url=f"{ollama}/v1", temperature=0, max_tokens=3)
    async with MemoryMesh(StatelessAgent("desk", model_client=model)) as client:
        with pytest.raises(NodeFaultError, match="max_tokens=3") as raised:
            await client.agent("desk").execute(QUESTION, progress=progress)
    assert raised.value.report.error_type == FaultTypes.MODEL_OUTPUT_CUT_OFF
    assert raised.value.report.details["text"]


async def test_tools_and_their_results_are_accepted(ollama):
    messages = [
        Message("user", QUESTION),
        Message("assistant", tool_calls=(ToolCallSpec("c1", "atlas", {"country": "France"}),)),
        Message("tool", "Paris", tool_call_id="c1"),
    ]
    *chunks, end = await chat(ollama, messages, tools=[ToolSpec("atlas", "Look up a country.")])
    assert {type(chunk) for chunk in chunks} == {TextChunk}
    assert end.stop_reason in ("end_turn", "max_tokens")


async def test_model_that_was_never_pulled_is_an_error_event(ollama):
    error, _ = await chat(ollama, [Message("user", QUESTION)], name="absent")
    assert isinstance(error, ErrorEvent)
    assert (error.detail["status_code"], "absent" in error.message) == (404, True)


@pytest.mark.parametrize("kind", ["agent", "backend"])
async def test_answer_streams_through_the_mesh(ollama, tansu_broker, kind):
    name = unique(kind)
    if kind == "agent":
        model = OpenAIModelClient(MODEL, base_url=f"{ollama}/v1", temperature=0)
        node = StatelessAgent(name, model_client=model, system_prompt="Answer in one sentence.")
    else:
        node = BackendAgent(name, backend=OllamaBackend(MODEL, base_url=ollama, temperature=0))
    async with Client.connect(tansu_broker.address) as client, Worker(client, [node]):
        handle = await client.agent(name).start(QUESTION, progress=True)
        pieces = [piece async for piece in handle.text()]
        streamed = await handle.result()
        whole = await client.agent(name).execute(QUESTION)
    assert "".join(pieces) == streamed.output
    for result in (streamed, whole):
        assert "Paris" in result.output
        assert result.usage.input_tokens > 0 < result.usage.output_tokens
