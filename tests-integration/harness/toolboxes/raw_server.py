"""An MCP server on no SDK, so that nothing corrects what it lists: `raw_server.py PAGES_FILE`.

The file maps each cursor to its page, with the first under "start". A call gives its arguments.
"""

import json
import sys
from pathlib import Path

PAGES = json.loads(Path(sys.argv[1]).read_text())


def result_of(method, params):
    match method:
        case "initialize":
            about = {"name": "raw", "version": "1"}
            return {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}},
                "serverInfo": about,
            }
        case "tools/list":
            return PAGES.get(params.get("cursor", "start"))
        case "tools/call":
            return {"content": [{"type": "text", "text": json.dumps(params["arguments"])}]}
    return None


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = result_of(request["method"], request.get("params") or {})
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
