"""An OpenAI endpoint that costs almost nothing, so that it leaves the cores to what is measured.

The prompt is its script: `rounds=1` tool calls come before the answer, each turn takes `delay=0`
seconds, and a streamed answer is `tokens=1` clock readings, `gap=0` seconds apart. With `flaky=1`,
each request is refused the first time.
"""

import asyncio
import json
import re
import sys
import time
from contextlib import suppress

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n%b\r\n\r\n"
BUSY = b"HTTP/1.1 503 Busy\r\ncontent-length: 0\r\n\r\n"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
refused = set()


def setting(body, name, default):
    found = re.search(rb"%b=([\d.]+)" % name, body)
    return float(found[1]) if found else default


def completion(kind, **choice):
    fields = {"id": "1", "object": kind, "created": 1, "model": "gpt-4.1", "usage": USAGE}
    return json.dumps({**fields, "choices": [{"index": 0, **choice}]}).encode()


def answer(body):
    done = body.count(b'"role":"tool"')
    if done >= setting(body, b"rounds", 1):
        message, reason = {"content": "Done."}, "stop"
    else:
        function = {"name": re.search(rb'"name":"([\w-]+)"', body)[1].decode()}
        function["arguments"] = json.dumps({"size": int(setting(body, b"size", 8))})
        call = {"id": f"call_{done}", "type": "function", "function": function}
        message, reason = {"tool_calls": [call]}, "tool_calls"
    message["role"] = "assistant"
    return completion("chat.completion", message=message, finish_reason=reason)


async def stream(body, writer):
    def send(data):
        writer.write(b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data))

    writer.write(HEAD % (b"text/event-stream", b"transfer-encoding: chunked"))
    send(completion("chat.completion.chunk", delta={"role": "assistant"}))
    await asyncio.sleep(0.05)  # The time to the first token, in which the request's work ends.
    for _ in range(int(setting(body, b"tokens", 1))):
        send(completion("chat.completion.chunk", delta={"content": f"{time.monotonic()} "}))
        await asyncio.sleep(setting(body, b"gap", 0))
    send(completion("chat.completion.chunk", delta={}, finish_reason="stop"))
    send(b"[DONE]")
    writer.write(b"0\r\n\r\n")


def is_refused(body):
    if not setting(body, b"flaky", 0):
        return False
    refused.symmetric_difference_update([body])
    return body in refused


async def serve(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            if delay := setting(body, b"delay", 0):
                print("Asked at", time.monotonic())
                await asyncio.sleep(delay)
            if is_refused(body):
                print("Refused.")
                writer.write(BUSY)
            elif b'"stream":true' in body:
                await stream(body, writer)
            else:
                data = answer(body)
                writer.write(HEAD % (b"application/json", b"content-length: %d" % len(data)) + data)
    writer.close()


async def main(port):
    server = await asyncio.start_server(serve, "127.0.0.1", int(port), backlog=2048)
    print("ready")
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
