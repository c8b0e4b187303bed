"""Where a key from the environment may go, and what is said when one is missing."""

import pytest
from pydantic_ai import ModelRequest, exceptions
from pydantic_ai.direct import model_request

from calfkit import AnthropicModelClient, OpenAIModelClient
from calfkit.backends import OllamaBackend
from harness.provider import APIS, BAD_KEY, Failure

AMBIENT_KEY = "ambient-5f1c9a7e3b"
PREFIXES = {"chat": "OPENAI", "responses": "OPENAI", "anthropic": "ANTHROPIC", "ollama": "OLLAMA"}
every_client = pytest.mark.parametrize("api", PREFIXES)


@pytest.fixture
def client(provider, api):
    def make(**options):
        if api == "ollama":
            return OllamaBackend("m", base_url=provider.url, **options).model
        return provider.client(api, **{"api_key": None, **options})

    return make


async def ask(model):
    async with model:
        return await model_request(model, [ModelRequest.user_text_prompt("Hello")])


@every_client
@pytest.mark.parametrize("configured", [None, "{url}/another-tenant", "{url}/v1/", "{url}"])
async def test_ambient_key_goes_only_to_the_configured_address(
    provider, client, api, configured, monkeypatch
):
    monkeypatch.setenv(f"{PREFIXES[api]}_API_KEY", AMBIENT_KEY)
    if configured:
        monkeypatch.setenv(f"{PREFIXES[api]}_BASE_URL", configured.format(url=provider.url))
    provider.script = ["Hi."]
    await ask(client())
    is_sent = AMBIENT_KEY in str(provider.requests[0].headers)
    assert is_sent == (configured in ("{url}/v1/", "{url}"))


@every_client
async def test_other_ambient_secrets_stay_away_from_another_server(provider, client, monkeypatch):
    for name in "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.setenv(name, AMBIENT_KEY)
    headers = [f"{name}: {AMBIENT_KEY}" for name in ("Authorization", "X-Api-Key", "X-Gateway-Key")]
    for name in "OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS":
        monkeypatch.setenv(name, "\n".join([*headers, "X-Team: billing"]))
    provider.script = ["Hi."]
    await ask(client(api_key="its-own-key", extra_headers={"X-Trace": "1"}))
    [request] = provider.requests
    assert AMBIENT_KEY not in str(request.headers)
    assert (request.key, request.headers["x-team"], request.headers["x-trace"]) == (
        "its-own-key",
        "billing",
        "1",
    )


@pytest.mark.parametrize(
    ("kind", "url", "is_its_makers"),
    [
        (OpenAIModelClient, "https://api.openai.com/v1/", True),
        (OpenAIModelClient, "https://eu.api.openai.com/v1", True),
        (AnthropicModelClient, "https://api.anthropic.com", True),
        (OpenAIModelClient, "http://api.openai.com/v1", False),
        (AnthropicModelClient, "https://api.anthropic.com.example", False),
        (AnthropicModelClient, "https://api.anthropic.com@other.example", False),
    ],
)
def test_only_the_makers_own_address_is_given_the_key(kind, url, is_its_makers, monkeypatch):
    """The clients are only made: no request is sent."""
    for prefix in "OPENAI", "ANTHROPIC":
        monkeypatch.setenv(f"{prefix}_API_KEY", AMBIENT_KEY)
    assert (kind("m", base_url=url).client.api_key == AMBIENT_KEY) == is_its_makers


@pytest.mark.parametrize("api", APIS)
async def test_refusal_for_want_of_a_key_says_what_to_set(host, provider, client, api, monkeypatch):
    provider.script = lambda request: Failure(401, "Unauthorized")
    variable = f"{PREFIXES[api]}_API_KEY"
    report = await host.fault(model := client())
    assert f"{type(model).__name__} has no key for this server. Pass api_key." in report.message
    monkeypatch.setenv(f"{PREFIXES[api]}_BASE_URL", provider.url)
    assert f"Set {variable}, or pass api_key." in (await host.fault(client())).message


@pytest.mark.parametrize("api", ["chat"])
async def test_wrong_key_is_traced_to_its_variable(provider, client, monkeypatch):
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    provider.script = [BAD_KEY]
    with pytest.raises(exceptions.ModelAuthenticationError, match="the key from OPENAI_API_KEY"):
        await ask(client())


@pytest.mark.parametrize("host", ["whole", "streamed"], indirect=True)
async def test_advice_to_use_the_responses_api_names_our_client(host, provider):
    report = await host.fault(OpenAIModelClient("gpt-6.1-sol", base_url=f"{provider.url}/v1"))
    assert "`OpenAIResponsesModelClient`" in report.message
