"""What a model is told of its calls."""

from typing import Any

from pydantic_ai.messages import BinaryContent, ModelRequest, ToolReturnPart, UserPromptPart

from calfkit_core.content.files import COMMON_IMAGES, image_type, mention, plain_type
from calfkit_core.content.parts import (
    ContentPart,
    FilePart,
    TextPart,
    is_invalid_call,
    is_retry,
    snapshot_of,
    text_of,
    value_of,
)
from calfkit_core.content.transcript import RawMessage, correction
from calfkit_core.values import json_text
from calfkit_worker.contract.context import CalleeResult, SeamContext, ToolCallResult
from calfkit_worker.nodes.model.files import is_for_models
from calfkit_worker.nodes.model.slimming import slim
from calfkit_worker.nodes.tool.returns import split


def tool_results(ctx: SeamContext) -> list[ToolCallResult]:
    return [result for result in ctx.callee_results if isinstance(result, ToolCallResult)]


def problem_with(results: list[CalleeResult]) -> str | None:
    """Say why a turn was of no use, if the agent or the tool found each of its calls invalid."""
    if all(is_invalid_call(result.parts) for result in results):
        return text_of(results[0].parts)
    return None


def results_messages(results: list[ToolCallResult]) -> list[RawMessage]:
    """Give the model the results of its calls, and then the `content` of each `ToolReturn`."""
    returns, prompts = [], []
    for result in results:
        value, content, metadata = split(result.parts)
        name, call_id = result.call.name, result.call.tool_call_id or ""
        said = _mixed([_word_of_edit(result), *value]) if result.edited else _content(value)
        returns.append(
            ToolReturnPart(name, said, call_id, metadata=metadata, outcome=result.outcome)
        )
        if content:
            prompts.append(UserPromptPart(_mixed(content)))
    messages = [slim(ModelRequest(returns))]
    if prompts:  # It is no person's prompt, so only this agent's model is to read it.
        messages.append(correction("") | {"parts": slim(ModelRequest(prompts))["parts"]})
    return messages


def _word_of_edit(result: ToolCallResult) -> TextPart:
    args = json_text(result.call.args)
    return TextPart(f"The person who approved this call changed its arguments to {args}.")


def _content(parts: list[ContentPart]) -> Any:
    if (snapshot := snapshot_of(parts)) and snapshot.label:  # A peer's `Approved | Refused`.
        return _plain({snapshot.label: value_of(parts)})
    if not any(isinstance(part, FilePart) for part in parts):
        return text_of(parts) if is_retry(parts) else _plain(value_of(parts))
    return _mixed(parts)


def _mixed(parts: list[ContentPart]) -> str | list[BinaryContent | str]:
    pieces = [_file(part) if isinstance(part, FilePart) else text_of([part]) for part in parts]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    return [piece for piece in pieces if not isinstance(piece, str) or piece.strip()]


def _plain(value: Any) -> Any:
    # On loading a history, pydantic-ai takes any object of this kind for a file.
    text = json_text(value)
    return text if '"kind":"binary"' in text else value


def _file(part: FilePart) -> BinaryContent | str:
    # An address is only ever shown: a tool must not make the agent's process fetch one.
    media_type: str | None = plain_type(part.media_type)
    if part.data and part.media_type.lower().startswith("image/"):
        # Providers refuse the whole request if an image is not what it is said to be.
        media_type = image_type(part.data) or (None if media_type in COMMON_IMAGES else media_type)
    file = BinaryContent(part.data, media_type=media_type) if part.data and media_type else None
    return file if file and is_for_models(file) else mention(part)
