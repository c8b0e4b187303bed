"""Names a request's run so that a retry finds it, on any server.

OpenAI's SDKs send a request again after a timeout or a lost connection, with no key. Only a header
that counts the attempts tells such a retry from a request that is meant to run a second time.
"""

import hashlib
import re
from collections.abc import Mapping

from calfkit_core.ids import new_id
from calfkit_server.errors import Refusal
from calfkit_server.service.access import Access

_DEFAULT_TIMEOUT = 600
_LONGEST_PAUSE = 60


async def id_for(access: Access, body: bytes, headers: Mapping[str, str]) -> str:
    """Give a new id, or for a retry that of the latest request like it."""
    prefix = f"chatcmpl-{hashlib.blake2b(body, digest_size=10).hexdigest()}-"
    retries = _number(headers.get("x-stainless-retry-count"))
    if retries and (earlier := await access.ids_starting(prefix)):
        run, taken_at = earlier[0]
        # The Python SDK names its timeout in the first header, and the others in the second.
        timeout = headers.get("x-stainless-read-timeout") or headers.get("x-stainless-timeout")
        reach = retries * ((_number(timeout) or _DEFAULT_TIMEOUT) + _LONGEST_PAUSE)
        since = access.connection.transport.now() - reach
        if taken_at >= since or await _was_open(access, run, since):
            return run
    return prefix + new_id()


async def _was_open(access: Access, run: str, since: float) -> bool:
    """A client with no timeout may have waited for days before it lost its connection."""
    try:
        ended_at = (await (await access.run(run)).state()).ended_at
    except Refusal:
        return False
    return ended_at is None or ended_at.timestamp() >= since


def _number(given: str | None) -> int:
    return int(found[0]) if (found := re.match(r"[0-9]{1,9}", given or "")) else 0
