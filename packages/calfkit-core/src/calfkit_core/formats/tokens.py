"""The token with which someone outside the mesh answers one call.

It is the call's reply address, signed: its holder can read it, but cannot aim it elsewhere.
"""

import hmac
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import to_json

from calfkit_core.content.parts import adapter_for
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.formats.wire import CallMessage

_VERSION = "ct1"
_TOKEN = re.compile(rf"({_VERSION}\.([\w-]{{1,4000}}))\.([0-9a-f]{{32}})", re.ASCII)


class Claim(NamedTuple):
    """What a token says."""

    correlation_id: str
    topic: str
    partition: int
    frame_id: str
    call_id: str
    tool: str


def claim_for(call: CallMessage, tool: str) -> Claim | None:
    """Return `None` unless a node's frame waits for the call."""
    to = call.reply_to
    if to and to.frame_id and to.call_id and to.partition is not None and _is_a_nodes(to.topic):
        return Claim(call.correlation_id, to.topic, to.partition, to.frame_id, to.call_id, tool)
    return None


def sign(claim: Claim, secret: str) -> str:
    text = f"{_VERSION}.{urlsafe_b64encode(to_json(claim)).decode().rstrip('=')}"
    return f"{text}.{_signature(text, secret)}"


def is_well_formed(token: str) -> bool:
    return bool(_TOKEN.fullmatch(token))


def verify(token: str, secrets: Iterable[str]) -> Claim | None:
    """Read a token, if one of these signed it."""
    found = _TOKEN.fullmatch(token)
    if found and any(hmac.compare_digest(found[3], _signature(found[1], s)) for s in secrets):
        with suppress(ValueError):
            claim: Claim = adapter_for(Claim).validate_json(urlsafe_b64decode(found[2] + "=="))
            return claim if _is_a_nodes(claim.topic) else None
    return None


def _signature(text: str, secret: str) -> str:
    return hmac.digest(secret.encode(), text.encode(), "sha256")[:16].hex()


def _is_a_nodes(topic: str) -> bool:
    node = NodeTopics.containing(topic)
    return node is not None and topic == node.returns
