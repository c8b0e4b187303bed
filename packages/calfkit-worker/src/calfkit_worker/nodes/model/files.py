"""Decides which of a conversation's files a model is sent, and which it is only told of.

A file in the latest prompt is sent, or the run fails. No other file may fail a run, or one bad file
would spoil every later turn that carries it.
"""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, TypeVar

from pydantic_ai import exceptions
from pydantic_ai.messages import BinaryContent, ModelMessage, ModelRequest
from pydantic_ai.models import Model

from calfkit_core.content.files import COMMON_IMAGES, mention
from calfkit_turns.endings import MODEL_ERRORS, ending_of
from calfkit_turns.members import members_of
from calfkit_turns.stop_reasons import Stop
from calfkit_worker.nodes.model.faults import FileUnsupportedError
from calfkit_worker.nodes.model.view import View

_T = TypeVar("_T")

_TEXT = re.compile(r"text/.+|application/(json|xml|toml|(x-)?yaml)|.+\+(json|xml|yaml)")
_COMMON = {*COMMON_IMAGES, "application/pdf"}
_ABOUT_A_FILE = re.compile(r"image|pdf|audio|video|document|media.type|mime|\bfile", re.I)
_BAD_REQUESTS = (None, 400, 413, 415, 422)
# For each kind of file, the flag in a model's profile, and the key of the types that narrow it.
_PROFILE_KEYS = {
    "image": ("supports_image_input", "supported_image_media_types"),
    "audio": ("supports_audio_file_input", "supported_audio_media_types"),
    "video": ("supports_video_input", "supported_video_media_types"),
    "document": ("supports_document_input", "supported_document_media_types"),
}


class _Trust(IntEnum):
    """When a provider refuses a request, the files that are trusted least are left out first."""

    NONE = 0
    UNCOMMON = 1
    UNANSWERED = 2
    ANSWERED = 3
    ASKED_ABOUT = 4


def is_for_models(file: BinaryContent) -> bool:
    """Whether any model could read it."""
    return bool(_kind_of(file) or _TEXT.fullmatch(file.media_type))


def as_text_only(view: View) -> list[ModelMessage]:
    """Give the messages for a reader that takes no files but those that are text."""
    if not view.has_files:
        return view.messages
    return _shown(view.messages, _trust_in(view, []), _Trust.UNCOMMON)


async def ask_with_files(
    view: View, model: Model, ask: Callable[[list[ModelMessage]], Awaitable[_T]]
) -> _T:
    if not view.has_files:
        return await ask(view.messages)
    trust = _trust_in(view, [member.profile for member in members_of(model)])
    *fallbacks, last = sorted({*trust.values(), _Trust.ASKED_ABOUT} - {_Trust.NONE})
    for least in fallbacks:
        try:
            return await ask(_shown(view.messages, trust, least))
        except MODEL_ERRORS as error:
            if not _may_be_for_a_file(error):
                raise
    try:
        return await ask(_shown(view.messages, trust, last))
    except MODEL_ERRORS as error:
        if (asked := _files_in(view.prompt)) and _is_for_a_file(error):
            raise FileUnsupportedError([file.media_type for file in asked]) from error
        raise


def _trust_in(view: View, profiles: Sequence[Mapping[str, Any]]) -> dict[int, _Trust]:
    """Judge each file, by its `id`. Raises if the latest prompt has one that cannot be sent."""

    def is_taken(file: BinaryContent) -> bool:
        return _text_of(file) is not None or any(_takes(profile, file) for profile in profiles)

    asked = _files_in(view.prompt)
    if refused := [file.media_type for file in asked if not is_taken(file)]:
        raise FileUnsupportedError(refused)
    trust = {}
    for message, following in zip(view.messages, [*view.messages[1:], None], strict=True):
        is_answered = following is not None and following.kind == "response"
        for file in _files_in(message):
            if not is_taken(file):
                trust[id(file)] = _Trust.NONE
            elif file.media_type in _COMMON or _TEXT.fullmatch(file.media_type):
                trust[id(file)] = _Trust.ANSWERED if is_answered else _Trust.UNANSWERED
            else:
                trust[id(file)] = _Trust.UNCOMMON
    return trust | dict.fromkeys(map(id, asked), _Trust.ASKED_ABOUT)


def _kind_of(file: BinaryContent) -> str | None:
    return next((kind for kind in _PROFILE_KEYS if getattr(file, f"is_{kind}")), None)


def _takes(profile: Mapping[str, Any], file: BinaryContent) -> bool:
    if (kind := _kind_of(file)) is None or _TEXT.fullmatch(file.media_type):
        return False
    flag, types = _PROFILE_KEYS[kind]
    listed = profile.get(types)
    # It is `audio/x-wav` to Python's `mimetypes`, and `audio/wav` in a profile.
    return profile.get(flag, True) and (not listed or file.media_type.replace("/x-", "/") in listed)


def _text_of(file: BinaryContent) -> str | None:
    """Providers differ on which kinds of text they take as a file, and all take it as text."""
    if not _TEXT.fullmatch(file.media_type):
        return None
    encoding = "utf-16" if file.data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return f"{mention(file)}\n{file.data.decode(encoding)}"
    except UnicodeDecodeError:
        return None


def _pieces(part: Any) -> list[Any]:
    content = getattr(part, "content", None)
    return list(content) if isinstance(content, list | tuple) else [content]


def _files_in(message: ModelMessage | None) -> list[BinaryContent]:
    parts = message.parts if isinstance(message, ModelRequest) else ()
    return [piece for part in parts for piece in _pieces(part) if isinstance(piece, BinaryContent)]


def _shown(
    messages: list[ModelMessage], trust: Mapping[int, _Trust], least: _Trust
) -> list[ModelMessage]:
    def shown(piece: Any) -> Any:
        if not isinstance(piece, BinaryContent):
            return piece
        return _text_of(piece) or piece if trust[id(piece)] >= least else mention(piece)

    def parts_of(message: ModelMessage) -> Iterator[Any]:
        part: Any
        for part in message.parts:
            if any(isinstance(piece, BinaryContent) for piece in _pieces(part)):
                pieces = list(map(shown, _pieces(part)))
                is_text = all(isinstance(piece, str) for piece in pieces)
                yield replace(part, content="\n".join(pieces) if is_text else pieces)
            else:
                yield part

    return [
        replace(m, parts=list(parts_of(m))) if m.kind == "request" and _files_in(m) else m
        for m in messages
    ]


def _may_be_for_a_file(error: Exception) -> bool:
    ending = ending_of(error)
    is_refusal = isinstance(error, exceptions.ModelAPIError | exceptions.FallbackExceptionGroup)
    if ending.stop is Stop.OVERFLOWED:
        return True
    is_lasting = ending.stop is Stop.FAILED and not ending.retryable
    return is_refusal and is_lasting and ending.status_code in _BAD_REQUESTS


def _is_for_a_file(error: Exception) -> bool:
    ending = ending_of(error)
    if ending.stop is Stop.OVERFLOWED or not _may_be_for_a_file(error):
        return False
    errors = getattr(error, "exceptions", [error])
    # The text of an HTTP error has the model's name too, which may be `gpt-audio`.
    said = " ".join(str(getattr(each, "body", None) or each) for each in errors)
    return ending.status_code in (413, 415) or bool(_ABOUT_A_FILE.search(said))
