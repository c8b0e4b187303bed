"""Everything that Calfkit stores, by the name of its published schema."""

from calfkit_client.control.deadletters import Cause, Origin
from calfkit_core.formats.pieces import Head
from calfkit_core.formats.rows import (
    ApprovalsRow,
    Bookmark,
    Cancellation,
    Heartbeat,
    Lease,
    Receipt,
    Spread,
    TokenKey,
)
from calfkit_core.formats.run_rows import Excerpt, RunRow
from calfkit_core.formats.wire import WireMessage
from calfkit_worker.engine.entries import JournalRecord, Seal

FORMATS = {
    "message": WireMessage,
    "head": Head,
    "advert": Heartbeat,
    "cancellation": Cancellation,
    "approval": ApprovalsRow,
    "bookmark": Bookmark,
    "lease": Lease,
    "spread": Spread,
    "token-key": TokenKey,
    "receipt": Receipt,
    "run": RunRow,
    "excerpt": Excerpt,
    "dead-letter": Cause,
    "origin": Origin,
    "journal": JournalRecord,
    "seal": Seal,
}
