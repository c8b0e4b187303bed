"""What `publish_as` writes: the user's bytes, with Calfkit's own part in the headers alone."""

import hashlib

from pydantic_core import from_json

from calfkit_client import tracing
from calfkit_client.broker.transport import Headers, Record
from calfkit_client.control.deadletters import Origin
from calfkit_core.content.parts import FilePart, to_parts
from calfkit_core.formats.wire import ReplyMessage
from calfkit_core.limits import MAX_CORRELATION_ID_CHARS

# Not `calf.`, which is left out when a record is forwarded.
ID_HEADER = "calfkit-id"
RUN_HEADER = "calfkit-run"


def headers_of(output_id: str, reply: ReplyMessage) -> Headers:
    texts = {ID_HEADER: output_id, RUN_HEADER: reply.correlation_id, **(reply.trace or {})}
    return [(name, text.encode()) for name, text in texts.items()]


def is_plain(record: Record) -> bool:
    """A model may have chosen its value, which is then no message however much it looks it."""
    return any(name == ID_HEADER for name, _ in record.headers)


def id_of(record: Record) -> str:
    """The same for a repeat. Not by its header alone, which stream processors pass on."""
    origin, digest = Origin.of(record), hashlib.sha256(record.value or b"").hexdigest()
    return origin.derive_id(_header(record, ID_HEADER), origin.key or "", digest)


def as_reply(record: Record) -> ReplyMessage:
    """Show it to a consumer as any other output."""
    try:
        parts = to_parts(from_json(record.value or b""))
    except ValueError:
        parts = [FilePart("application/octet-stream", data=record.value)]
    run = _header(record, RUN_HEADER)[:MAX_CORRELATION_ID_CHARS] or id_of(record)
    return ReplyMessage(correlation_id=run, parts=parts, trace=tracing.trace_in(record.headers))


def _header(record: Record, name: str) -> str:
    return (dict(record.headers).get(name) or b"").decode(errors="replace")
