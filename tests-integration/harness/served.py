"""A small shop behind real servers on loopback, with three logins."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import httpx2
import uvicorn
from pydantic import BaseModel

from calfkit import Agent, Client, Interactive, ToolAllowlist, ToolContext, agent_tool
from calfkit.server import Caller, create_app
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.client import pattern_of
from harness.waiting import eventually

LOGINS = {
    "ada": Caller("ada", deps={"customer": "secret-deps-of-ada"}),
    "bob": Caller("bob", deps={"customer": "secret-deps-of-bob"}, agents=["desk"]),
    "olga": Caller("olga", operator=True),
    "oscar": Caller("oscar", operator=True),
}
"""By token. All that only an operator may see has the word `secret` in it."""


async def authenticate(request):
    return LOGINS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


class Label(BaseModel):
    topic: str
    urgency: int


class Shop:
    """The agent `desk` calls the tool that a prompt begins with, and repeats any other prompt.

    `track` answers, `refund` needs an approval, `collect` fails until `is_carrier_up`, and `hold`
    waits for `release`. The agent `labeller` gives a typed output.
    """

    def __init__(self):
        self.calls = []
        self.is_carrier_up = False
        self.release = asyncio.Event()
        self.model = ScriptedModel(self._answer)

        @agent_tool
        async def track(ctx: ToolContext, order: str) -> str:
            """Find a parcel."""
            self.calls.append(("track", dict(ctx.deps)))
            return "secret-result"

        @agent_tool
        async def refund(order: str, euros: int) -> str:
            """Pay an order back."""
            self.calls.append(("refund", euros))
            return "secret-result"

        @agent_tool
        async def collect(order: str) -> str:
            """Have a parcel fetched."""
            self.calls.append(("collect", self.is_carrier_up))
            if not self.is_carrier_up:
                raise ConnectionError("The secret-carrier is down.")
            return "secret-result"

        @agent_tool
        async def hold(order: str) -> str:
            """Take a while."""
            self.calls.append(("hold", None))
            await self.release.wait()
            return "secret-result"

        tools = [track, refund, collect, hold]
        policy = ToolAllowlist({"track", "collect", "hold"}, fallback=Interactive())
        desk = Agent(
            "desk",
            description="Answers customers.",
            model_client=self.model,
            tools=tools,
            permission=policy,
        )
        label = ScriptedModel(lambda _: Label(topic="refunds", urgency=7))
        self.nodes = [desk, Agent("labeller", model_client=label, final_output_type=Label), *tools]

    def _answer(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            return "It is done." if "secret-result" in last.content else "It was not done."
        name = last.content.partition(" ")[0]
        if name not in request.tools:
            return f"You said: {last.content}"
        args = {"euros": 80} if name == "refund" else {}
        return ["One moment.", tool_call(name, order="secret-order", **args)]


class _Uvicorn(uvicorn.Server):
    def capture_signals(self):
        return nullcontext()


@asynccontextmanager
async def listening(app, port=0):
    """Serve an ASGI app in this event loop, and give its URL. At the end, cut its connections."""
    listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    server = _Uvicorn(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await eventually(lambda: server.started or serving.done())
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving


class Server:
    """One replica, with a client of its own. `server["ada"]` is an HTTP client with that login."""

    def __init__(self, client, port=0, **options):
        self.client = client
        self._port = port
        self._options = {"authenticate": authenticate} | options
        self._stack = AsyncExitStack()
        self._http = {}

    @classmethod
    def at(cls, url):
        """Talk to a server that is running already."""
        server = cls(None)
        server.url = url
        return server

    async def __aenter__(self):
        if self.client is None:
            return self
        pattern = pattern_of(self.client)
        own = Client(pattern.broker.fork(), namespace=pattern.namespace.name or "")
        self.app = create_app(await self._stack.enter_async_context(own), **self._options)
        self.url = await self._stack.enter_async_context(listening(self.app, self._port))
        return self

    async def __aexit__(self, *exc_info):
        await self.stop()
        for http in self._http.values():
            await http.aclose()

    async def stop(self):
        await self._stack.aclose()

    def __getitem__(self, token):
        if token not in self._http:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            self._http[token] = httpx2.AsyncClient(
                base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
            )
        return self._http[token]

    async def start(self, token, prompt, agent="desk", **fields):
        reply = await self[token].post(
            f"/api/agents/{agent}/runs", json={"prompt": prompt, **fields}
        )
        assert reply.status_code == (200 if fields.get("wait") else 202), reply.text
        return reply.json()

    async def run_when(self, token, run, status):
        async def look():
            found = (await self[token].get(f"/api/runs/{run}")).json()
            return found.get("status") == status and found

        return await eventually(look)

    async def approval(self):
        """Wait for an approval to be asked for."""

        async def look():
            return (await self["olga"].get("/api/approvals")).json()["approvals"]

        return (await eventually(look))[0]

    async def events(self, token, run, after=None):
        """Yield each event's JSON, with its `id` added."""
        headers = {"Last-Event-ID": after} if after else {}
        async with self[token].stream("GET", f"/api/runs/{run}/events", headers=headers) as reply:
            assert reply.status_code == 200, await reply.aread()
            fields = {}
            async for line in reply.aiter_lines():
                name, _, value = line.partition(": ")
                fields[name] = value
                if not line and "data" in fields:
                    yield json.loads(fields.pop("data")) | {"id": fields.get("id")}


class Balancer(httpx2.AsyncHTTPTransport):
    """An HTTP client's transport that sends each request to the next of `servers`."""

    def __init__(self, *servers):
        super().__init__(verify=False)
        self.servers = list(servers)
        self.requests = []
        self.answered = {}
        """The statuses so far, by method."""

    async def handle_async_request(self, request):
        server = self.servers[len(self.requests) % len(self.servers)]
        self.requests.append(request)
        request.url = request.url.copy_with(port=httpx2.URL(server.url).port)
        response = await super().handle_async_request(request)
        self.answered.setdefault(request.method, []).append(response.status_code)
        return response
