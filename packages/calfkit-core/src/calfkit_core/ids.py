"""Fresh ids for runs and reports, and derived ids for everything that may be sent twice."""

import hashlib
import os
import time
import uuid


def new_id() -> str:
    """Return a UUID7, which sorts by time."""
    bits = (time.time_ns() // 1_000_000) << 80 | int.from_bytes(os.urandom(10))
    bits = bits & ~(0xF << 76) | 0x7 << 76
    bits = bits & ~(0x3 << 62) | 0x2 << 62
    return str(uuid.UUID(int=bits))


def derive_id(*parts: str | int) -> str:
    """Return the same id for the same parts, in every process and every release."""
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=12).hexdigest()
