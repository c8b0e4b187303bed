"""A scripted model provider on loopback, for the real OpenAI and Anthropic SDKs to talk to.

    @pytest.mark.parametrize("api", APIS)
    async def test_adds(api):
        with Provider([call("add", a=1, b=2), "It is 3."]) as provider:
            agent = StatelessAgent("maths", model_client=provider.client(api), ...)
            ...
        assert provider.requests[-1].results == ["3"]

A script is a list of turns, each used once in the order that requests arrive, or a function
from a `Request` to a turn. `by_turn([...])` makes a function that picks by the conversation's
length, which suits concurrent runs and repeated requests. A function runs in the request's own
thread, so it may block.

| A turn                                   | The answer                                        |
|------------------------------------------|---------------------------------------------------|
| `"text"`                                 | That text, streamed a word at a time              |
| `call("add", a=1)`, or a list of calls   | Tool calls with fresh ids                         |
| `Call("add", '{"a":', id="call_0")`      | A call with raw arguments, or an id of your own   |
| `Reply(text, calls, reasoning=, ...)`    | Any mix; see `Reply` for cut-offs, usage and gates |
| `Reply("")`, `Reply()`                   | An empty text block; no content at all            |
| `Failure(429)`, `BAD_KEY`, `TOO_LONG`    | An HTTP error. The SDKs try 429 and 5xx 3 times   |
| `Raw(body, events)`                      | Exactly that, from a server that bends the protocol |
| `HANG`                                   | Nothing, until the provider closes                |

A request that a real provider would refuse gets a 400, uses no turn and is listed in
`provider.rejected`. Another process reaches the server with `model_client(api, provider.url)`,
or through the variables in `provider.env`.
"""

from harness.provider.requests import Request, Said
from harness.provider.script import (
    BAD_KEY,
    HANG,
    TOO_LONG,
    Call,
    Failure,
    Gate,
    Raw,
    Reply,
    by_turn,
    call,
)
from harness.provider.server import API_KEY, APIS, Provider, model_client

__all__ = [
    "APIS",
    "API_KEY",
    "BAD_KEY",
    "HANG",
    "TOO_LONG",
    "Call",
    "Failure",
    "Gate",
    "Provider",
    "Raw",
    "Reply",
    "Request",
    "Said",
    "by_turn",
    "call",
    "model_client",
]
