"""Reads a request's body within the limits, so that no route meets one that is too much."""

import codecs
from collections.abc import Callable

from pydantic_core import from_json
from starlette.requests import Request
from starlette.types import Message, Receive

from calfkit_core.limits import MAX_JSON_DEPTH
from calfkit_core.values import check_depth
from calfkit_server.errors import Refusal
from calfkit_server.limits import MAX_BODY_BYTES, MAX_BODY_VALUES


def within_limit(receive: Receive) -> Receive:
    """Refuse a body that is too large to whoever reads it, `authenticate` included."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        _check_size(size := size + len(message.get("body", b"")))
        return message

    return counting


def replaying(body: bytes, receive: Receive) -> Receive:
    """Give a body that has been read to its next reader."""
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


async def read_body(request: Request, hold: Callable[[int], None]) -> bytes:
    """Return a body that is empty, or is JSON."""
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() and len(declared) < 20 else 0)
    chunks = []
    async for chunk in request.stream():
        hold(len(chunk))
        chunks.append(chunk)
    if body := b"".join(chunks).removeprefix(codecs.BOM_UTF8):
        _check_type(request.headers.get("content-type", ""))
        _check_json(body)
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Send less."
        raise Refusal(413, "too_large", message)


def _check_type(given: str) -> None:
    # A form on another site can send the other types without asking first.
    media_type = given.partition(";")[0].strip().lower()
    if media_type != "application/json" and not (
        media_type.startswith("application/") and media_type.endswith("+json")
    ):
        raise Refusal(415, "not_json", "Send JSON, with `Content-Type: application/json`.")


def _check_json(body: bytes) -> None:
    too_deep = f"The body is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it."
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_BODY_VALUES:
        message = f"The body has over {MAX_BODY_VALUES:,} commas and brackets. Send less."
        raise Refusal(413, "too_large", message)
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion" in str(error):
            raise Refusal(400, "too_deep", too_deep) from None
        raise Refusal(400, "malformed", f"The body is not JSON in UTF-8: {error}.") from None
    try:
        check_depth(value, MAX_JSON_DEPTH, "The body")
    except ValueError:
        raise Refusal(400, "too_deep", too_deep) from None
