"""A server in front of a mesh, and an HTTP client that is light enough to leave it the cores."""

import json
from contextlib import asynccontextmanager

import aiohttp

from harness.names import free_port


@asynccontextmanager
async def served(rig, mesh):
    port = free_port()
    process = rig.spawn("server", json.dumps(mesh.where | {"port": port}))
    await process.wait_for("Uvicorn running", timeout=120)
    url = f"http://127.0.0.1:{port}"
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=600),
        raise_for_status=True,
    ) as http:
        yield Server(process.pid, url, http, f"/api/agents/{mesh.name}")
    process.kill()


class Server:
    def __init__(self, pid, url, http, agent_path):
        self.pid = pid
        self.url = url
        self._http = http
        self._agent_path = agent_path

    async def read(self, path, **query):
        login = {"Authorization": "Bearer operator"}
        async with self._http.get(f"/api/{path}", params=query, headers=login) as response:
            return await response.json()

    async def start(self, prompt, **fields):
        body = {"prompt": prompt, **fields}
        async with self._http.post(f"{self._agent_path}/runs", json=body) as response:
            return await response.json()

    async def run(self, prompt="rounds=1", **fields):
        assert (await self.start(prompt, wait=True, **fields))["output"] == "Done."

    async def events(self, run):
        """Yield the name of each."""
        async with self._http.get(f"/api/runs/{run['id']}/events") as response:
            async for line in response.content:
                if line.startswith(b"event: "):
                    yield line.split()[1].decode()

    async def erase(self, conversation):
        async with self._http.delete(f"{self._agent_path}/conversations/{conversation}"):
            pass
