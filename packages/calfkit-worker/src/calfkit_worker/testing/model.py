"""A model that says what it is told to."""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel
from pydantic_core import to_jsonable_python

from calfkit_core.content.history import History
from calfkit_core.events import Message, ToolSpec
from calfkit_core.values import json_text
from calfkit_worker.nodes.agent.output.declaration import FINAL_RESULT
from calfkit_worker.nodes.agent.output.forms import WRAPPER


def tool_call(name: str, /, **args: Any) -> ToolCallPart:
    """A turn, or part of one, in which the model calls a tool."""
    return ToolCallPart(name, to_jsonable_python(args))


@dataclass(frozen=True)
class ScriptedRequest:
    """What the model was asked, for one turn."""

    instructions: str | None
    messages: list[Message]
    tools: dict[str, ToolSpec]


class ScriptedModel(FunctionModel):
    """Takes the turns of a script in order, and keeps what it was asked in `requests`.

    A turn is text, a `tool_call()`, a structured output, a list that mixes calls with those, an
    exception to raise, or a function of the `ScriptedRequest` that gives one of these. A function
    in place of the whole script answers every turn.
    """

    def __init__(self, script: Iterable[Any] | Callable[[ScriptedRequest], Any]) -> None:
        super().__init__(self._respond, stream_function=self._stream, model_name="scripted")
        self.requests: list[ScriptedRequest] = []
        self._script = (
            script if callable(script) else [script] if isinstance(script, str) else [*script]
        )

    async def _respond(self, messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        tools = {
            tool.name: ToolSpec(tool.name, tool.description or "", tool.parameters_json_schema)
            for tool in info.function_tools
        }
        request = ScriptedRequest(info.instructions, History(messages).to_messages(), tools)
        self.requests.append(request)
        turn: Any = self._script
        if isinstance(turn, list):
            if len(self.requests) > len(turn):
                raise AssertionError(f"The script has {len(turn)} turn(s), and needs one more.")
            turn = turn[len(self.requests) - 1]
        if callable(turn):
            turn = turn(request)
        if inspect.isawaitable(turn):
            turn = await turn
        if isinstance(turn, BaseException):
            raise turn
        is_mix = isinstance(turn, list) and any(isinstance(p, ToolCallPart) for p in turn)
        is_text = isinstance(turn, list) and info.model_request_parameters.output_mode == "text"
        return ModelResponse([_part(p, info) for p in (turn if is_mix or is_text else [turn])])

    async def _stream(
        self, messages: list[ModelMessage], info: AgentInfo
    ) -> AsyncIterator[str | DeltaToolCalls]:
        parts = (await self._respond(messages, info)).parts
        yield ""
        for index, part in enumerate(parts):
            if isinstance(part, ToolCallPart):
                args = part.args if isinstance(part.args, str) else part.args_as_json_str()
                yield {index: DeltaToolCall(part.tool_name, args, tool_call_id=part.tool_call_id)}
            elif isinstance(part, TextPart):
                for word in re.findall(r"\S+\s*|\s+", part.content):
                    yield word


def _part(piece: Any, info: AgentInfo) -> TextPart | ToolCallPart:
    if isinstance(piece, ToolCallPart):
        return piece
    if isinstance(piece, str):
        return TextPart(piece)
    parameters, output = info.model_request_parameters, to_jsonable_python(piece)
    name = "None" if piece is None else type(piece).__name__
    if parameters.output_object and not info.output_tools:
        schema = json_text(parameters.output_object.json_schema)
        is_named = json_text({"kind": {"type": "string", "const": name}})[1:-1] in schema
        data = {"result": {"kind": name, "data": output}} if is_named else output
        return TextPart(json_text(data))
    if not info.output_tools:
        raise TypeError(f"The script gives {piece!r:.80}, but the agent has no final_output_type.")
    tools = info.output_tools
    if len(tools) > 1:
        tools = [tool for tool in tools if tool.parameters_json_schema.get("title") == name]
    if len(tools) != 1:  # The agent takes a value under the bare name, if its type is clear.
        return ToolCallPart(FINAL_RESULT, {WRAPPER: output})
    key = tools[0].outer_typed_dict_key
    return ToolCallPart(tools[0].name, {key: output} if key else output)
