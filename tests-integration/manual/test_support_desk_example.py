"""The commands of docs/support-desk.md, in order, give the output that it shows."""

import json
import re
import shutil
import sys
from pathlib import Path

from harness import eventually
from harness.ck import Shell
from harness.names import free_port

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "support-desk.md").read_text()
STEPS = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)


def shows(shown, output):
    """An ellipsis in the page stands for any text."""
    patterns = [".*".join(map(re.escape, line.split("…"))) for line in shown.splitlines()]
    return all(re.search(pattern, output) for pattern in patterns)


async def test_page_runs_as_written(tmp_path, processes):
    shutil.copytree(DOCS / "examples/support_desk", tmp_path / "support_desk")
    shell, bind = Shell(tmp_path, f"127.0.0.1:{free_port()}"), f"127.0.0.1:{free_port()}"
    shell.env["PATH"] = f"{Path(sys.executable).parent}:{shell.env['PATH']}"
    (start, _), (helper, _), *steps, (stop, _) = STEPS
    serve_nodes, serve_http = start.splitlines()
    session = helper.replace("127.0.0.1:8000", bind)

    async def run(command):
        return (await shell.ck("-ec", f"{session}\n{command}", program=["bash"])).stdout

    async def run_until(command, shown):
        print(command, output := await run(command))
        return shows(shown, output) and output

    try:
        await run(serve_nodes)
        words = *serve_http.split(), "--bind", bind
        server = processes.spawn("env", *words, env=shell.env, cwd=tmp_path)
        await server.wait_for(bind)
        session += "\n".join(re.findall(r"^export .*", server.output, re.MULTILINE))

        for command, shown in steps:
            if not shown:
                assert '"error":{' not in await run(command)
                continue
            output = await eventually(lambda step=(command, shown): run_until(*step), 60)
            if command == 'api "$SAM" approvals\n':
                session += f"\nID={json.loads(output)['approvals'][0]['id']}"
        assert sum(bool(shown) for _, shown in steps) == 5

        refusals = {
            "api wrong agents": "unauthorized",
            'api "$ADA" approvals': "forbidden",
            'api "$BO" runs/kettle': "not_found",
            """api "$ADA" agents/refunds/runs '{"prompt": "A-2"}'""": "not_found",
        }
        for command, code in refusals.items():
            assert json.loads(await run(command))["error"]["code"] == code
        assert await server.stop() == 0
        assert "Traceback" not in server.output + await run("ck dev logs")
        await run(stop)
    finally:
        await shell.ck("dev", "down")
