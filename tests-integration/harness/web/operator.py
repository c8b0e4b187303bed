"""Uses a server that `ck` started, through the link that it printed."""

import re

import httpx2


def link_in(output):
    return re.findall(r"Console: (\S+)", output)[-1]


class Operator(httpx2.AsyncClient):
    def __init__(self, link, token=None):
        url, _, in_link = link.partition("#token=")
        headers = {"Authorization": f"Bearer {token or in_link}"}
        super().__init__(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)

    async def read(self, path, **query):
        return (await self.get(f"/api/{path}", params=query)).raise_for_status().json()

    async def do(self, path, **body):
        return (await self.post(f"/api/{path}", json=body)).raise_for_status().json()
