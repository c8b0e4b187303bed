"""An MCP server on the official SDK, 1.x or 2.x: `server.py FOLDER [PORT]`.

It notes what happens in `FOLDER/events`, and is steered by the JSON in `FOLDER/settings`.
"""

import json
import os
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import anyio
from mcp import types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server

FOLDER = Path(sys.argv[1])
PAGE = 3
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
tools = [
    {"name": "echo", "description": "Say it back.", "inputSchema": TEXT},
    *(
        {"name": name, "inputSchema": {"type": "object"}}
        for name in ("give", "repeat", "refuse", "wait", "crash", "toggle", "forget", "describe")
    ),
]
sessions = {"seen": set(), "forgotten": set()}
last_request = {}


def setting(name, default=None):
    return json.loads((FOLDER / "settings").read_text()).get(name, default)


def note(event):
    with (FOLDER / "events").open("a") as events:
        print(event, file=events)


def list_tools(cursor):
    start, listed = int(cursor or 0), tools + setting("tools", [])
    following = start + PAGE if start + PAGE < len(listed) else None
    following = {"loops": PAGE, "endless": start + PAGE}.get(setting("listing"), following)
    page = {"tools": listed[start : start + PAGE], "nextCursor": following and str(following)}
    return types.ListToolsResult.model_validate(page)


async def call_tool(name, args, tell_of_change):
    note(f"called {name}")
    text = name
    match name:
        case "echo":
            text = args["text"]
        case "give":
            return types.CallToolResult.model_validate(args)
        case "repeat":
            text = "x" * args["count"]
        case "refuse":
            raise protocol_error(args["code"], args["message"])
        case "wait" | "wait_to_pay":
            await wait_for_release()
        case "crash":
            os._exit(3)
        case "toggle":
            extra = {"name": "extra", "inputSchema": {"type": "object"}}
            (tools.remove if extra in tools else tools.append)(extra)
            await tell_of_change()
        case "forget":
            sessions["forgotten"] |= sessions["seen"]
        case "describe":
            text = json.dumps({"env": dict(os.environ), "cwd": os.getcwd(), **last_request})
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)])


async def wait_for_release():
    try:
        while not setting("released"):  # noqa: ASYNC110
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        note("cancelled")
        raise


if version("mcp").startswith("1."):
    from mcp import McpError
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
    from starlette.applications import Starlette
    from starlette.routing import Mount

    server = Server("test")

    def protocol_error(code, message):
        return McpError(types.ErrorData(code=code, message=message))

    async def on_list(request):
        return types.ServerResult(list_tools(request.params and request.params.cursor))

    async def on_call(request):
        tell = server.request_context.session.send_tool_list_changed
        params = request.params
        return types.ServerResult(await call_tool(params.name, params.arguments, tell))

    server.request_handlers |= {types.ListToolsRequest: on_list, types.CallToolRequest: on_call}

    def http_app():
        manager = StreamableHTTPSessionManager(server)
        routes = [Mount("/", manager.handle_request)]
        return Starlette(routes=routes, lifespan=lambda app: manager.run())

else:
    from mcp import MCPError as protocol_error
    from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

    bus = InMemorySubscriptionBus()

    async def on_list(ctx, params):
        return list_tools(params and params.cursor)

    async def on_call(ctx, params):
        return await call_tool(
            params.name, params.arguments, lambda: bus.publish(ToolsListChanged())
        )

    server = Server(
        "test",
        on_list_tools=on_list,
        on_call_tool=on_call,
        on_subscriptions_listen=ListenHandler(bus),
    )
    http_app = server.streamable_http_app


def serve_http(port):
    import uvicorn
    from starlette.responses import Response

    inner = http_app()

    async def app(scope, receive, send):
        if scope["type"] == "http":
            if status := setting("status"):
                note("refused")
                return await Response(None, status, {"Retry-After": "7"})(scope, receive, send)
            headers = {name.decode(): value.decode() for name, value in scope["headers"]}
            last_request.update(headers=headers, query=scope["query_string"].decode())
            if session := headers.get("mcp-session-id"):
                sessions["seen"].add(session)
            if session in sessions["forgotten"]:
                headers["mcp-session-id"] = "0" * 32
            scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
            scope["path"] = "/mcp"
        return await inner(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
    print("ready", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


async def serve_stdio():
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as streams:
        await server.run(*streams, options)


note(f"started {os.getpid()}")
if complaint := setting("exit"):
    sys.exit(complaint)
if len(sys.argv) > 2:
    serve_http(int(sys.argv[2]))
else:
    anyio.run(serve_stdio)
