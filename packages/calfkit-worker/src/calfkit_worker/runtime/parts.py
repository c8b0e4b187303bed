"""What the inputs of one partition share."""

from dataclasses import dataclass

from calfkit_worker.runtime.conversations import ConversationKeeper
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.sender import Sender
from calfkit_worker.runtime.step_services import PartitionServices
from calfkit_worker.scheduling.scheduler import KeyedLocks
from calfkit_worker.store.journal import Journal
from calfkit_worker.streams.prompts import Prompter
from calfkit_worker.waits.waits import Waits


@dataclass(frozen=True)
class PartitionParts:
    hosted: HostedNode
    journal: Journal
    waits: Waits
    services: PartitionServices
    sender: Sender
    run_locks: KeyedLocks
    conversations: ConversationKeeper
    prompter: Prompter
