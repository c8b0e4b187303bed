"""One view of the three APIs' requests, and the rules by which providers refuse them.

Where the providers differ on pairing, repeated ids or arguments, the strictest rule holds for all.
"""

import base64
import json
import re
from dataclasses import dataclass, field

from jsonschema import Draft202012Validator

from harness.provider.script import Call

OPENAI_SEAL = "sealed-by-openai"
ANTHROPIC_SEAL = "sealed-by-anthropic"
_SCHEMAS = Draft202012Validator(Draft202012Validator.META_SCHEMA)
_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_CALL_ID = {
    "chat": re.compile(r".{1,40}", re.S),
    "responses": re.compile(r".{1,64}", re.S),
    "anthropic": re.compile(r"[a-zA-Z0-9_-]+"),
}
_ITEM_ID_PREFIX = {"reasoning": "rs", "function_call": "fc", "message": "msg"}


class Rejected(Exception):
    """A real provider would answer 400."""


@dataclass
class Said:
    """A message. `role` is user, assistant or tool; a tool's message has its `call_id`."""

    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None


@dataclass
class Request:
    """What a model was asked. `tools` maps names to `{"description", "schema"}`."""

    api: str
    body: dict = field(repr=False)
    headers: dict = field(repr=False)
    system: str = ""
    messages: list[Said] = field(default_factory=list)
    tools: dict[str, dict] = field(default_factory=dict)

    @property
    def model(self):
        return self.body["model"]

    @property
    def stream(self):
        return bool(self.body.get("stream"))

    @property
    def key(self):
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        return self.headers.get("x-api-key", bearer)

    @property
    def prompt(self):
        """The last user message."""
        return next((m.text for m in reversed(self.messages) if m.role == "user"), "")

    @property
    def results(self):
        """The text of every tool result, oldest first."""
        return [m.text for m in self.messages if m.role == "tool"]

    @property
    def files(self):
        """The media type and the bytes of each file, in whichever form this API has for it."""
        return list(_files_in(self.body))

    @property
    def turn(self):
        """How many times the model has spoken since the last user message."""
        roles = [m.role for m in reversed(self.messages)]
        return roles[: [*roles, "user"].index("user")].count("assistant")

    @property
    def text(self):
        """The system text and every message, to search in."""
        return "\n".join([self.system, *(m.text for m in self.messages)])


def read_request(api, body, headers):
    request = Request(api, body, headers)
    {"chat": _read_chat, "responses": _read_responses, "anthropic": _read_anthropic}[api](request)
    _require(request.messages or request.system, "at least one message is required")
    _check_calls(request)
    return request


def _files_in(value):
    match value:
        case {"type": "base64", "media_type": media_type, "data": data}:
            yield media_type, base64.b64decode(data, validate=True)
        case {"type": "input_audio", "input_audio": {"format": kind, "data": data}}:
            yield f"audio/{kind}", base64.b64decode(data, validate=True)
        case (
            {"type": "image_url", "image_url": {"url": url}}
            | {"type": "file", "file": {"file_data": url}}
            | {"type": "input_image", "image_url": url}
            | {"type": "input_file", "file_data": url}
        ):
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            yield media_type, base64.b64decode(data, validate=True)
        case dict() | list():
            for item in value.values() if isinstance(value, dict) else value:
                yield from _files_in(item)


def _require(condition, complaint):
    if not condition:
        raise Rejected(complaint)


def _text(content):
    if isinstance(content, list):
        return "".join(block.get("text", f"[{block.get('type')}]") for block in content)
    return content or ""


def _add_system(request, content):
    blocks = content if isinstance(content, list) else [{"text": content}]
    request.system = "\n".join(filter(None, [request.system, *(b["text"] for b in blocks)]))


def _add_tool(request, tool, schema_key):
    name, schema = tool["name"], tool.get(schema_key) or {}
    _require(_TOOL_NAME.fullmatch(name), f"invalid tool name {name!r}")
    _require(name not in request.tools, f"tool names must be unique: {name!r}")
    _require(schema.get("type") == "object", f"the schema of {name!r} must have type 'object'")
    _require(not schema.keys() & {"anyOf", "oneOf", "allOf"}, f"{name!r} has alternatives")
    _require(_SCHEMAS.is_valid(schema), f"the schema of {name!r} is invalid")
    if schema_key == "input_schema":
        keys = schema.get("properties", {})
        _require(all(map(_PROPERTY.fullmatch, keys)), f"{name!r} has an invalid property key")
    request.tools[name] = {"description": tool.get("description") or "", "schema": schema}


def _parsed_call(function, call_id):
    try:
        args = json.loads(function["arguments"])
    except ValueError:
        args = function["arguments"]
    return Call(function["name"], args, call_id)


def _read_chat(request):
    _require(request.body.get("tools") != [], "'tools' may not be an empty array")
    for tool in request.body.get("tools", []):
        _add_tool(request, tool["function"], "parameters")
    for message in request.body["messages"]:
        role, content = message["role"], message.get("content")
        if role in ("system", "developer"):
            _add_system(request, content)
            continue
        calls = [_parsed_call(c["function"], c["id"]) for c in message.get("tool_calls", [])]
        _require(calls or content not in (None, []), f"a message of the {role} has no content")
        request.messages.append(Said(role, _text(content), calls, message.get("tool_call_id")))


def _read_responses(request):
    _add_system(request, request.body.get("instructions"))
    for tool in request.body.get("tools") or []:
        if tool["type"] == "function":
            _add_tool(request, tool, "parameters")
    items, messages = request.body["input"], request.messages
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind, role = item.get("type", "message"), item.get("role")
        prefix = _ITEM_ID_PREFIX.get(kind, "")
        _require((item.get("id") or prefix).startswith(prefix), f"expected an id like {prefix!r}")
        if kind == "reasoning":
            _require(item.get("encrypted_content") == OPENAI_SEAL, "unverifiable reasoning item")
        elif kind == "function_call_output":
            messages.append(Said("tool", _text(item["output"]), call_id=item["call_id"]))
        elif kind == "function_call" or role == "assistant":
            if not messages or messages[-1].role != "assistant":
                messages.append(Said("assistant"))
            messages[-1].text += _text(item.get("content"))
            if kind == "function_call":
                messages[-1].calls.append(_parsed_call(item, item["call_id"]))
        elif role == "user":
            messages.append(Said("user", _text(item["content"])))
        elif role in ("system", "developer") and kind == "message":
            _add_system(request, item["content"])


def _read_anthropic(request):
    _require("max_tokens" in request.body, "max_tokens: field required")
    _add_system(request, request.body.get("system"))
    for tool in request.body.get("tools", []):
        _add_tool(request, tool, "input_schema")
    for message in request.body["messages"]:
        role, content = message["role"], message["content"]
        _require(content, "all messages must have non-empty content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for block in blocks:
            if block["type"] == "text":
                _require(block["text"].strip(), "text content blocks must be non-empty")
            elif block["type"] == "thinking":
                _require(block["signature"] == ANTHROPIC_SEAL, "invalid signature in thinking")
        if role == "system":
            _add_system(request, blocks)
        elif role == "assistant":
            text = _text([b for b in blocks if b["type"] == "text"])
            uses = [Call(b["name"], b["input"], b["id"]) for b in blocks if b["type"] == "tool_use"]
            request.messages.append(Said(role, text, uses))
        else:
            request.messages += [
                Said("tool", _text(b.get("content")), call_id=b["tool_use_id"])
                if b["type"] == "tool_result"
                else Said("user", _text([b]))
                for b in blocks
            ]
    _require(request.messages, "at least one message is required")


def _check_calls(request):
    seen, waiting = set(), set()
    for message in request.messages:
        if message.role == "tool":
            _require(message.call_id in waiting, f"result {message.call_id!r} follows no call")
            waiting.remove(message.call_id)
            continue
        _require(not waiting, f"calls with no result straight after them: {sorted(waiting)}")
        for made in message.calls:
            _require(_CALL_ID[request.api].fullmatch(made.id), f"invalid call id {made.id!r}")
            _require(made.id not in seen, f"call ids must be unique: {made.id!r}")
            _require(_TOOL_NAME.fullmatch(made.name), f"invalid name in a call: {made.name!r}")
            _require(isinstance(made.args, dict), f"arguments must be an object: {made.args!r}")
            seen.add(made.id)
            waiting.add(made.id)
    _require(not waiting, f"calls with no result straight after them: {sorted(waiting)}")
