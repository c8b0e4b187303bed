"""Content, to and from A2A's parts. A data part holds each number as a float, in no set order."""

import base64
import json
import mimetypes
from collections.abc import Iterable
from typing import Any

from a2a.types import Part
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Value

from calfkit_core.content.files import plain_type
from calfkit_core.content.parts import FilePart
from calfkit_server.service.views import Answer, File

OUTPUT_TYPES = ["text/plain", "application/json"]

_FIRST_INEXACT = 2**53
_DEEPEST = 24
"""Protobuf reads 100 levels, takes three for each of JSON's, and needs some for the task."""
_ACCEPTABLE = {*OUTPUT_TYPES, "text", "text/*", "text/markdown", "application/*", "*/*"}


def check_output_modes(accepted: Iterable[str]) -> None:
    if (modes := set(map(plain_type, accepted))) and not modes & _ACCEPTABLE:
        raise ContentTypeNotSupportedError(f"Accept {' or '.join(OUTPUT_TYPES)} as an output mode.")


def piece_of(part: Part) -> str | FilePart:
    """Give a part as a piece of a prompt."""
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "data":
            return json.dumps(value_in(part.data), ensure_ascii=False)
        case "raw":
            media_type = part.media_type or mimetypes.guess_type(part.filename)[0]
            return FilePart(plain_type(media_type), data=part.raw)
        case "url":
            raise ContentTypeNotSupportedError("Send a file's bytes. An address is not fetched.")
    raise InvalidParamsError("A part has no content. Give it `text`, `data` or `raw`.")


def value_in(held: Value) -> Any:
    """Give JSON whose whole numbers are whole again, and whose keys are the same in a retry."""
    match held.WhichOneof("kind"):
        case "struct_value":
            fields = held.struct_value.fields
            return {key: value_in(fields[key]) for key in sorted(fields)}
        case "list_value":
            return list(map(value_in, held.list_value.values))
        case "number_value" if abs(held.number_value) >= _FIRST_INEXACT:
            raise InvalidParamsError(
                "A data part has a number so large that it may have been rounded. Send the JSON "
                "in a text part."
            )
        case "number_value" if held.number_value.is_integer():
            return int(held.number_value)
        case "number_value" | "string_value" | "bool_value" as kind:
            return getattr(held, kind)
    return None


def data_part(value: Any) -> Part:
    """What a data part would change goes as JSON in a text part."""
    if _fits(value, _DEEPEST):
        return Part(data=ParseDict(value, Value()), media_type="application/json")
    return Part(text=json.dumps(value, ensure_ascii=False), media_type="application/json")


def parts_of(answer: Answer) -> list[Part]:
    files = list(map(_file_part, answer.files))
    if answer.output is None:
        return files
    said = Part(text=answer.output) if isinstance(answer.output, str) else data_part(answer.output)
    return [said, *files]


def _file_part(file: File) -> Part:
    if file.data is None:
        return Part(url=file.uri or "", media_type=file.media_type)
    return Part(raw=base64.b64decode(file.data), media_type=file.media_type)


def _fits(value: Any, levels: int) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(_fits(each, levels - 1) for each in inner)
    return not isinstance(value, int) or abs(value) < _FIRST_INEXACT
