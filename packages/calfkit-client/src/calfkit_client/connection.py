"""What a process holds open on a mesh. Everything that talks to one is given this."""

import asyncio

from calfkit_client.broker.provisioning import ProvisioningConfig, Topics
from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import KTableReaderTuning, Transport
from calfkit_client.control.approvals import ApprovalTable
from calfkit_client.control.directory import Directory
from calfkit_client.inbox.reader import Inbox
from calfkit_core.formats import topics
from calfkit_core.formats.rows import Cancellation


class Connection:
    """Owns the transport, the topics, the tables and the inbox. Each opens on first use."""

    def __init__(
        self,
        transport: Transport,
        provisioning: ProvisioningConfig | None = None,
        *,
        inbox_topic: str | None = None,
        directory_tuning: KTableReaderTuning | None = None,
        stale_after: float | None = None,
        catchup_timeout: float = 30,
    ) -> None:
        self.transport = transport
        self.provisioning = provisioning
        self.topics = Topics(transport, provisioning)
        self.known_topics: set[str] = set()
        self.inbox = Inbox(transport, self.topics, inbox_topic)
        self.directory = Directory(transport, directory_tuning, catchup_timeout, stale_after)
        self.approvals = ApprovalTable(transport, catchup_timeout)
        self.cancellations: Table[Cancellation] = Table(
            transport, topics.CANCELLATIONS, Cancellation, None, catchup_timeout
        )

    async def close(self) -> None:
        parts = self.inbox, self.directory, self.approvals, self.cancellations
        await asyncio.gather(*(part.close() for part in parts))
        await self.transport.close()
