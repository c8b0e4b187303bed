"""What the routes answer with. The SDK's own types would take most of a second to import."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel, Field

from calfkit_core.events import Usage
from calfkit_core.faults import FaultTypes
from calfkit_server.errors import refusal_for
from calfkit_server.protocols.openai.errors import error_of, refusal_of_fault
from calfkit_server.service.events import Completed, Ending, Failed, Text
from calfkit_server.service.run import Run
from calfkit_server.service.views import File
from calfkit_server.web.streams import sse


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "calfkit"
    description: str | None = None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class OutputMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None = Field(description="The output. A typed one is JSON.")
    refusal: str | None = None
    files: list[File] = Field(default_factory=list, exclude_if=lambda files: not files)


class Choice(BaseModel):
    index: int = 0
    message: OutputMessage
    finish_reason: Literal["stop", "length", "content_filter"]
    logprobs: None = None

    @classmethod
    def of(cls, ending: Ending, run: Run) -> "Choice":
        """Raises a refusal for a fault that is no way for a completion to finish."""
        if isinstance(ending, Completed):
            message = OutputMessage(content=ending.text or "", files=ending.files)
            return cls(message=message, finish_reason="stop")
        if ending.text is None:
            raise refusal_of_fault(ending, run.id)
        if ending.error.type == FaultTypes.MODEL_REFUSED:
            message = OutputMessage(content=ending.text or None, refusal=ending.error.message)
            return cls(message=message, finish_reason="content_filter")
        return cls(message=OutputMessage(content=ending.text), finish_reason="length")


class CompletionUsage(BaseModel):
    """Of the whole run: every turn of every agent in it."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, usage: Usage) -> "CompletionUsage":
        read, written = usage.input_tokens or 0, usage.output_tokens or 0
        total = usage.total_tokens or read + written
        return cls(prompt_tokens=read, completion_tokens=written, total_tokens=total)


class Completion(BaseModel):
    id: str = Field(description="The run's id.")
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: CompletionUsage

    @classmethod
    def of(cls, ending: Ending, run: Run) -> "Completion":
        choices, usage = [Choice.of(ending, run)], CompletionUsage.of(ending.usage)
        return cls(**_head(run), choices=choices, usage=usage)


async def chunks(run: Run, with_usage: bool) -> AsyncGenerator[str, None]:
    """Frame a run's text as it is written. An error ends the stream with no `[DONE]`."""
    head = (
        _head(run) | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})
    )

    def chunk(finish_reason: str | None = None, **delta: Any) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return sse(json.dumps(head | {"choices": [choice]}))

    yield chunk(role="assistant", content="")
    try:
        async with aclosing(run.events()) as events:
            async for event in events:
                if isinstance(event, Text):
                    yield chunk(content=event.text)
                elif isinstance(event, Completed | Failed):
                    choice, usage = Choice.of(event, run), CompletionUsage.of(event.usage)
    except Exception as error:
        yield sse(error_of(refusal_for(error)).model_dump_json())
        return
    if rest := choice.message.model_dump(exclude={"role", "content"}, exclude_none=True):
        yield chunk(**rest)
    yield chunk(choice.finish_reason)
    if with_usage:
        yield sse(json.dumps(head | {"choices": [], "usage": usage.model_dump()}))
    yield sse("[DONE]")


def _head(run: Run) -> dict[str, Any]:
    return {"id": run.id, "created": int(time.time()), "model": run.agent}
