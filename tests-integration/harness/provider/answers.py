"""A scripted reply in each API's format: as one body, and as the events of a stream."""

import json
import re

from harness.provider.requests import ANTHROPIC_SEAL, OPENAI_SEAL
from harness.provider.script import Reply, fresh_id

# Stands in a stream after the first chunk of text, where a reply may pause or drop.
MIDWAY = object()
_CREATED = 1_790_000_000
_ANTHROPIC_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def answer(request, reply):
    """Return the body, and a lazy stream of the events that add up to it."""
    return {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[request.api](
        request.model, reply, request.body
    )


def error_body(api, status, message, code=None):
    if api == "anthropic":
        kind = _ANTHROPIC_ERRORS.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _chunks(reply):
    if isinstance(reply.text, str):
        return re.findall(r"\s*\S+|\s+", reply.text) or [""]
    return list(reply.text or ())


def _text_events(reply, event):
    for position, chunk in enumerate(_chunks(reply)):
        yield event(chunk)
        if position == 0:
            yield MIDWAY


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _id_of(call, prefix):
    return fresh_id(prefix) if call.id is None else call.id


def _chat(model, reply, asked):
    head = {"id": fresh_id("chatcmpl"), "created": _CREATED, "model": model}
    finish = "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"
    finish = reply.stop or finish
    calls = [
        {
            "id": _id_of(call, "call"),
            "type": "function",
            "function": {"name": call.name, "arguments": call.raw_args},
        }
        for call in reply.calls
    ]
    text = None if reply.text is None else "".join(_chunks(reply))
    message = {"role": "assistant", "content": text, "tool_calls": calls or None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.refusal:
        message["refusal"] = reply.refusal
    usage = reply.usage and {
        "prompt_tokens": reply.usage[0],
        "prompt_tokens_details": {"cached_tokens": reply.cached[0]},
        "completion_tokens": reply.usage[1],
        "total_tokens": sum(reply.usage),
    }

    def chunk(finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    def events():
        yield chunk(role="assistant")
        if reply.reasoning:
            yield chunk(reasoning_content=reply.reasoning)
        yield from _text_events(reply, lambda piece: chunk(content=piece))
        if reply.refusal:
            yield chunk(refusal=reply.refusal)
        for index, call in enumerate(calls):
            first, rest = _halves(call["function"]["arguments"])
            opening = {**call, "function": {**call["function"], "arguments": first}}
            yield chunk(tool_calls=[{"index": index, **opening}])
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": rest}}])
        yield chunk(finish)
        if usage and asked.get("stream_options", {}).get("include_usage"):
            yield {**chunk(), "choices": [], "usage": usage}
        yield "[DONE]"

    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}, events()


def _responses_message(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    head = {"type": "message", "id": fresh_id("msg"), "role": "assistant", "status": "completed"}
    return {**head, "content": content, **fields}


def _responses_items(reply):
    if reply.reasoning:
        yield {
            "type": "reasoning",
            "id": fresh_id("rs"),
            "summary": [{"type": "summary_text", "text": reply.reasoning}],
            "encrypted_content": OPENAI_SEAL,
        }
    if reply.commentary:
        yield _responses_message(reply.commentary, phase="commentary")
    if reply.text is not None:
        phase = {"phase": "final_answer"} if reply.commentary else {}
        yield _responses_message("".join(_chunks(reply)), **phase)
    if reply.refusal:
        yield _responses_message("", content=[{"type": "refusal", "refusal": reply.refusal}])
    for call in reply.calls:
        yield {
            "type": "function_call",
            "id": fresh_id("fc"),
            "call_id": _id_of(call, "call"),
            "name": call.name,
            "arguments": call.raw_args,
            "status": "completed",
        }


def _responses_item_events(reply, index, item):
    def event(kind, **fields):
        return {"type": f"response.{kind}", "output_index": index, "item_id": item["id"], **fields}

    if item["type"] == "reasoning":
        [part] = item["summary"]
        yield event("output_item.added", item={**item, "summary": []})
        yield event("reasoning_summary_part.added", summary_index=0, part={**part, "text": ""})
        yield event("reasoning_summary_text.delta", summary_index=0, delta=part["text"])
    elif item["type"] == "message":
        [part] = item["content"]
        place = {"content_index": 0, "logprobs": []}
        yield event("output_item.added", item={**item, "content": [], "status": "in_progress"})
        if part["type"] == "refusal":
            yield event("refusal.done", content_index=0, refusal=part["refusal"])
        else:
            said = Reply(part["text"]) if item.get("phase") == "commentary" else reply
            yield event("content_part.added", content_index=0, part={**part, "text": ""})
            yield from _text_events(said, lambda t: event("output_text.delta", delta=t, **place))
            yield event("output_text.done", text=part["text"], **place)
    else:
        yield event("output_item.added", item={**item, "arguments": "", "status": "in_progress"})
        for half in _halves(item["arguments"]):
            yield event("function_call_arguments.delta", delta=half)
    yield event("output_item.done", item=item)


def _responses(model, reply, asked):
    stop = reply.stop or ("max_output_tokens" if reply.cut_off else "completed")
    status = stop if stop in ("completed", "failed", "cancelled", "incomplete") else "incomplete"
    body = {
        "id": fresh_id("resp"),
        "object": "response",
        "created_at": _CREATED,
        "model": model,
        "status": status,
        "incomplete_details": None if stop == status else {"reason": stop},
        "output": list(_responses_items(reply)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": reply.usage
        and {
            "input_tokens": reply.usage[0],
            "input_tokens_details": {"cached_tokens": reply.cached[0]},
            "output_tokens": reply.usage[1],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": sum(reply.usage),
        },
    }

    def events():
        begun = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        yield {"type": "response.created", "response": body | begun}
        for index, item in enumerate(body["output"]):
            yield from _responses_item_events(reply, index, item)
        yield {"type": f"response.{status.replace('cancelled', 'incomplete')}", "response": body}

    numbered = (e if e is MIDWAY else {**e, "sequence_number": n} for n, e in enumerate(events()))
    return body, numbered


def _anthropic_input(call):
    # Only a stream can carry arguments that are not JSON. In a body they stand as a string.
    try:
        return json.loads(call.raw_args or "{}")
    except ValueError:
        return call.raw_args


def _anthropic_block_events(reply, index, block, raw_args):
    def start(**emptied):
        return {"type": "content_block_start", "index": index, "content_block": block | emptied}

    def delta(kind, **fields):
        return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}

    if block["type"] == "thinking":
        yield start(thinking="", signature="")
        yield delta("thinking_delta", thinking=block["thinking"])
        yield delta("signature_delta", signature=block["signature"])
    elif block["type"] == "text":
        yield start(text="")
        yield from _text_events(reply, lambda text: delta("text_delta", text=text))
    else:
        yield start(input={})
        for half in _halves(next(raw_args)):
            yield delta("input_json_delta", partial_json=half)
    yield {"type": "content_block_stop", "index": index}


def _anthropic(model, reply, asked):
    blocks = []
    if reply.reasoning:
        blocks += [{"type": "thinking", "thinking": reply.reasoning, "signature": ANTHROPIC_SEAL}]
    if reply.text is not None:
        blocks += [{"type": "text", "text": "".join(_chunks(reply))}]
    blocks += [
        {"type": "tool_use", "id": _id_of(c, "toolu"), "name": c.name, "input": _anthropic_input(c)}
        for c in reply.calls
    ]
    reason = "max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn"
    stop = {"stop_reason": reply.stop or reason, "stop_sequence": None}
    if reply.refusal:
        details = {"type": "refusal", "explanation": reply.refusal}
        stop |= {"stop_reason": "refusal", "stop_details": details}
    # This API always has a usage object; a gateway that counts nothing sends zeros.
    read, written = reply.usage or (0, 0)
    inputs = {
        "input_tokens": read - sum(reply.cached),
        "cache_read_input_tokens": reply.cached[0],
        "cache_creation_input_tokens": reply.cached[1],
    }
    head = {"id": fresh_id("msg"), "type": "message", "role": "assistant", "model": model}

    def events():
        usage = {**inputs, "output_tokens": 0}
        yield {"type": "message_start", "message": {**head, "content": [], "usage": usage}}
        raw_args = (call.raw_args for call in reply.calls)
        for index, block in enumerate(blocks):
            yield from _anthropic_block_events(reply, index, block, raw_args)
        yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": written}}
        yield {"type": "message_stop"}

    usage = {**inputs, "output_tokens": written}
    return {**head, **stop, "content": blocks, "usage": usage}, events()
