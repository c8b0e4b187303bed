"""A request for a completion, and the run that it asks for."""

import mimetypes
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from calfkit_client.runs.prompts import content_of
from calfkit_core.content import transcript
from calfkit_core.content.parts import FilePart
from calfkit_server.errors import Refusal, checking_input
from calfkit_server.protocols.openai.errors import Unsupported
from calfkit_server.web.requests import file_part

_DATA_URL = re.compile(r"data:([^,]{0,256});base64,", re.IGNORECASE)
_AS_DATA = "This server fetches nothing. Send the bytes, as `data:image/png;base64,...`."


class TextContent(BaseModel):
    type: Literal["text"]
    text: str

    def piece(self) -> str:
        return self.text


class RefusalContent(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def piece(self) -> str:
        return self.refusal


class ImageUrl(BaseModel):
    url: str = Field(description="A `data:` URL in base64.")


class ImageContent(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl

    def piece(self) -> FilePart:
        if (file := _file_at(self.image_url.url)) is None:
            raise Unsupported("image_url.url", _AS_DATA)
        return file


class InputAudio(BaseModel):
    data: str
    format: Literal["wav", "mp3"]


class AudioContent(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio

    def piece(self) -> FilePart:
        media_type = "audio/wav" if self.input_audio.format == "wav" else "audio/mpeg"
        return file_part(media_type, self.input_audio.data)


class InputFile(BaseModel):
    file_data: str | None = Field(default=None, description="A `data:` URL, or bare base64.")
    filename: str | None = Field(default=None, description="It gives bare base64 its type.")


class FileContent(BaseModel):
    type: Literal["file"]
    file: InputFile

    def piece(self) -> FilePart:
        if not (data := self.file.file_data):
            raise Unsupported("file.file_id", "This server keeps no uploads. Send `file_data`.")
        if file := _file_at(data):
            return file
        suffix = (self.file.filename or "").rpartition(".")[2]
        media_type = mimetypes.guess_type(f"file.{suffix}" if suffix.isalnum() else "")[0]
        if media_type is None:
            message = "A file's type is not known. Send it as `data:application/pdf;base64,...`."
            raise Refusal(400, "invalid", message)
        return file_part(media_type, data)


def _file_at(url: str) -> FilePart | None:
    head = _DATA_URL.match(url)
    return file_part(head[1], url[head.end() :]) if head else None


_Content = TextContent | RefusalContent | ImageContent | AudioContent | FileContent


class InputMessage(BaseModel):
    """Clients send back whatever a reply had, so other fields are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[Annotated[_Content, Field(discriminator="type")]] | str | None = None
    refusal: str | None = None
    tool_calls: list[object] | None = None
    function_call: object = None

    def pieces(self) -> list[str | FilePart]:
        if self.role in ("tool", "function") or self.tool_calls or self.function_call:
            raise Unsupported("tool_calls", "An agent calls its own tools. Leave out yours.")
        if isinstance(self.content, list):
            return [part.piece() for part in self.content]
        return [self.content or self.refusal or ""]

    def text(self) -> str:
        texts = [piece for piece in self.pieces() if isinstance(piece, str)]
        if isinstance(self.content, list) and len(texts) < len(self.content):
            raise Refusal(400, "invalid", "Only a user's message can have files.")
        return "\n".join(texts)

    def in_history(self) -> transcript.RawMessage | None:
        """`None` if it is blank, which a provider would refuse."""
        if self.role != "user":
            return transcript.answer(text, None) if (text := self.text()).strip() else None
        with checking_input():
            return None if _is_blank(said := self.pieces()) else transcript.prompt(content_of(said))


def _is_blank(pieces: list[str | FilePart]) -> bool:
    return all(isinstance(piece, str) and not piece.strip() for piece in pieces)


class StreamOptions(BaseModel):
    include_usage: StrictBool | None = None


@dataclass(frozen=True)
class Turn:
    prompt: list[str | FilePart]
    history: list[transcript.RawMessage] | None
    instructions: str | None


class CompletionRequest(BaseModel):
    """Of OpenAI's other fields, hints such as `temperature` are not used. The rest are refused."""

    model_config = ConfigDict(extra="allow")

    model: str = Field(description="An agent's name.")
    messages: list[InputMessage] = Field(min_length=1)
    stream: StrictBool | None = None
    stream_options: StreamOptions | None = None
    conversation: str | None = Field(
        default=None, description="Has the agent keep the history. Send only what is new."
    )

    def turn(self) -> Turn:
        rules = [m.text() for m in self.messages if m.role in ("system", "developer")]
        said = [m for m in self.messages if m.role not in ("system", "developer")]
        prompt = said[-1].pieces() if said else []
        if _is_blank(prompt) or said[-1].role != "user":
            raise Refusal(400, "invalid", "The messages must end with one in which a user speaks.")
        history = list(filter(None, map(InputMessage.in_history, said[:-1])))
        if history and self.conversation is not None:
            message = "A conversation keeps its own history. Send only the user's new message."
            raise Refusal(400, "invalid", message)
        return Turn(prompt, history or None, "\n\n".join(filter(str.strip, rules)) or None)
