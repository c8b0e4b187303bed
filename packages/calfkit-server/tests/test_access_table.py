"""Every route, as nobody, as another caller, as the owner and as an operator."""

from typing import NamedTuple

from fastapi.routing import iter_route_contexts

from calfkit.server import create_app
from harness.served import authenticate


class Row(NamedTuple):
    """The statuses for each login. `ada` owns the runs, and may call `labeller`. `bob` may not."""

    route: str
    other: int
    owner: int
    operator: int
    url: str | None = None
    body: object = None
    nobody: int = 401
    headers: dict[str, str] | None = None


CHAT = "/api/agents/{name}/conversations/{id}"
CARD = "/.well-known/agent-card.json"
A2A_MESSAGE = {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "x"}]}
A2A_SEND = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": A2A_MESSAGE}}
AGUI_RUN = {
    "threadId": "t",
    "runId": "r",
    "messages": [{"id": "m", "role": "user", "content": "x"}],
}
AGUI_ANSWER = {"interruptId": "made-up", "status": "cancelled"}
COMPLETION = {"model": "labeller", "messages": [{"role": "user", "content": "x"}]}
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
ROWS = [
    Row("GET /openapi.json", 200, 200, 200, nobody=200),
    Row("GET /", 200, 200, 200, nobody=200),
    Row("GET /console/{edition}/{file}", 200, 200, 200, "/console/1/main.js", nobody=200),
    Row("GET /api/me", 200, 200, 200),
    Row("GET /v1/models", 200, 200, 200),
    Row("GET /v1/models/{name}", 404, 200, 200, "/v1/models/labeller"),
    Row("POST /v1/chat/completions", 404, 200, 200, body=COMPLETION),
    # What MCP refuses a login is mostly in the body of a 200, and its own tests read that.
    Row("POST /mcp", 200, 200, 200, body=LIST_TOOLS),
    Row("POST /mcp/", 200, 200, 200, body=LIST_TOOLS),
    Row("GET /mcp", 404, 404, 404, headers={"Mcp-Session-Id": "made-up"}),
    Row("GET /mcp/", 406, 406, 406, headers={"Accept": "application/json"}),
    Row("GET /api/agents", 200, 200, 200),
    Row("GET /api/agents/{name}", 404, 200, 200, "/api/agents/labeller"),
    Row(
        "POST /api/agents/{name}/runs", 404, 202, 202, "/api/agents/labeller/runs", {"prompt": "x"}
    ),
    Row("GET /api/runs/{id}", 404, 200, 200, "/api/runs/{done}"),
    Row("GET /api/runs/{id}/events", 404, 200, 200, "/api/runs/{done}/events"),
    Row("POST /api/runs/{id}/cancel", 404, 202, 202, "/api/runs/{done}/cancel"),
    Row("POST /api/runs/{id}/resume", 404, 202, 202, "/api/runs/{failed}/resume"),
    Row("GET /api/runs", 200, 200, 200),
    Row("GET /api/runs/{id}/timeline", 403, 403, 200, "/api/runs/{done}/timeline"),
    Row("GET /api/runs/{id}/timeline/content", 403, 403, 200, "/api/runs/{done}/timeline/content"),
    Row(
        "GET /api/runs/{id}/timeline/content/{span}",
        403,
        403,
        404,
        "/api/runs/{done}/timeline/content/0",
    ),
    Row("GET /api/mesh", 403, 403, 200),
    Row("GET /api/stats", 403, 403, 200),
    Row("GET /api/resumable", 403, 403, 200),
    Row("POST /api/resumable", 403, 403, 200, body={"runs": []}),
    Row("GET /api/deadletters", 403, 403, 200),
    Row("GET /api/deadletters/{id}", 403, 403, 404, "/api/deadletters/0"),
    Row("POST /api/deadletters/{id}/replay", 403, 403, 404, "/api/deadletters/0/replay"),
    Row("GET /api/approvals", 403, 403, 200),
    Row("GET /api/approvals/{id}", 403, 403, 200, "/api/approvals/{approval}"),
    Row(
        "POST /api/approvals/{id}",
        403,
        403,
        200,
        "/api/approvals/{approval}",
        {"decision": "allow"},
    ),
    Row(f"GET {CHAT}", 404, 200, 200, "/api/agents/labeller/conversations/c"),
    Row(f"GET {CHAT}", 403, 403, 200, "/api/agents/desk/conversations/c?in_mesh=1"),
    Row(f"DELETE {CHAT}", 404, 204, 204, "/api/agents/labeller/conversations/c"),
    Row(f"DELETE {CHAT}", 403, 403, 204, "/api/agents/desk/conversations/c?in_mesh=1"),
    Row("POST /api/completions", 404, 404, 404, body={"token": "made-up"}),
    Row("GET /a2a/{name}/.well-known/agent-card.json", 404, 200, 200, f"/a2a/labeller{CARD}"),
    Row("POST /a2a/{name}", 404, 200, 200, "/a2a/labeller", A2A_SEND),
    Row("POST /a2a/{name}/", 404, 200, 200, "/a2a/labeller/", A2A_SEND),
    Row("POST /agui/{name}", 404, 200, 200, "/agui/labeller", AGUI_RUN),
    Row("POST /agui/{name}", 403, 403, 200, "/agui/desk", AGUI_RUN | {"resume": [AGUI_ANSWER]}),
]


async def test_every_route_has_a_row(client):
    app = create_app(client, authenticate=authenticate)
    routes = {
        f"{method} {route.path_format}"
        for route in iter_route_contexts(app.routes)
        for method in route.methods or ["ANY"]
        if method != "HEAD"
    }
    assert routes == {row.route for row in ROWS}


async def test_each_route_answers_each_login_as_its_row_says(served, subtests):
    await served.start("ada", "refund it")
    names = {
        "approval": (await served.approval())["id"],
        "done": (await served.start("ada", "track it", wait=True))["id"],
        "failed": (await served.start("ada", "collect it", wait=True))["id"],
    }
    await served.run_when("ada", names["done"], "completed")
    for row in ROWS:
        method, path = row.route.split()
        expected = {"": row.nobody, "wrong": row.nobody, "bob": row.other, "ada": row.owner}
        for login, status in (expected | {"olga": row.operator}).items():
            url = (row.url or path).format(**names)
            reply = await served[login].request(method, url, json=row.body, headers=row.headers)
            with subtests.test(row.route, login=login):
                assert reply.status_code == status, reply.text
                assert login == "olga" or "secret-" not in reply.text
