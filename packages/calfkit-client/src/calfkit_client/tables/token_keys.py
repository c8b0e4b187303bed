"""The secrets that sign completion tokens. Each namespace has its own."""

import secrets

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import Transport
from calfkit_core.formats.rows import TokenKey
from calfkit_core.formats.tokens import Claim, verify
from calfkit_core.formats.topics import TOKEN_KEYS
from calfkit_core.ids import new_id


class TokenKeys(Table[TokenKey]):
    """Workers that start together may each add a secret, so any of them verifies a token."""

    def __init__(self, transport: Transport, topics: Topics, timeout: float) -> None:
        super().__init__(transport, TOKEN_KEYS, TokenKey, timeout=timeout)
        self._topics = topics

    @property
    def secret(self) -> str | None:
        """The one to sign with."""
        return self.rows[min(self.rows)].secret if self.rows else None

    async def open_for_signing(self) -> None:
        await self.sync()
        if not self.rows:
            await self._topics.require([TOKEN_KEYS])
            await self.put(new_id(), TokenKey(secret=secrets.token_hex(32)))
            await self.sync()

    async def claim_of(self, token: str) -> Claim | None:
        if claim := self._verified(token):
            return claim
        await self.sync()
        return self._verified(token)

    def _verified(self, token: str) -> Claim | None:
        return verify(token, [row.secret for row in self.rows.values()])
