"""The HTTP server, which gives each connection a thread."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from harness.provider.answers import MIDWAY, answer, error_body
from harness.provider.requests import Rejected, read_request
from harness.provider.script import Failure, Raw, Reply, as_answer

APIS = ("chat", "responses", "anthropic")
# It has no `sk-` prefix, so a test that finds it hidden has not merely matched a pattern.
API_KEY = "scripted-key-5f1c9a7e3b"
_PATHS = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "anthropic"}


def model_client(api, url, **settings):
    """Return the model client for one of `APIS`, aimed at the provider on `url`."""
    from calfkit import providers

    kind, name, base_url = {
        "chat": (providers.OpenAIModelClient, "gpt-4.1", f"{url}/v1"),
        "responses": (providers.OpenAIResponsesModelClient, "gpt-6.1-sol", f"{url}/v1"),
        "anthropic": (providers.AnthropicModelClient, "claude-sonnet-4-6", url),
    }[api]
    return kind(name, **{"base_url": base_url, "api_key": API_KEY, **settings})


class Provider:
    """Serves `script` from construction until `close()`, which raises what the script raised.

    `requests` lists those that were accepted, and `rejected` the reason for each that was not.
    `script` may be replaced at any time.
    """

    def __init__(self, script=()):
        self.script = script
        self.requests = []
        self.rejected = []
        self._script_errors = []
        self._lock = threading.Lock()
        self._server = _Server(self._answer_to)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    @property
    def script(self):
        return self._script

    @script.setter
    def script(self, script):
        self._script = script if callable(script) else list(script)

    @property
    def env(self):
        """The variables that aim both SDKs here."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": API_KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": API_KEY,
        }

    def client(self, api="chat", **settings):
        return model_client(api, self.url, **settings)

    def close(self):
        self._server.close()
        if self._script_errors:
            raise self._script_errors.pop(0)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def _answer_to(self, api, body, headers):
        try:
            request = read_request(api, body, headers)
        except Rejected as reason:
            self.rejected.append(str(reason))
            return None, Failure(400, str(reason))
        try:
            with self._lock:
                self.requests.append(request)
                if not callable(script := self._script):
                    assert script, f"The script has no turn left for {request}"
                    return request, as_answer(script.pop(0))
            return request, as_answer(script(request))
        except Exception as error:
            self._script_errors.append(error)
            return request, Failure(400, f"The script raised {error!r}")


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, answer_to):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer_to = answer_to
        self.closing = threading.Event()
        self.connections = set()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        # Tests kill callers in the middle of a request, and replies drop connections on purpose.
        with suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self):
        length = int(self.headers["content-length"])
        if len(sent := self.rfile.read(length)) < length:
            raise ConnectionResetError
        api = _PATHS.get(urlsplit(self.path).path)
        if api is None:
            self._send(404, error_body(api, 404, f"No such path: {self.path}"))
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        request, reply = self.server.answer_to(api, json.loads(sent), headers)
        if isinstance(reply, Failure):
            message = reply.message.replace("{key}", request.key if request else "")
            self._send(
                reply.status, error_body(api, reply.status, message, reply.code), reply.headers
            )
            return
        if isinstance(reply, Raw):
            if request.stream:
                self._stream(Reply(""), reply.events)
            else:
                self._send(200, reply.body)
            return
        if reply.gate:
            reply.gate.hold(self.server.closing)
        body, events = answer(request, reply)
        if request.stream:
            self._stream(reply, events)
        else:
            self._interrupt(reply)
            self._send(200, body)

    def _interrupt(self, reply):
        if reply.pause:
            reply.pause.hold(self.server.closing)
        if reply.drop:
            raise ConnectionAbortedError

    def _send(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, reply, events):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        if reply.text is None:
            self._interrupt(reply)
        for event in events:
            if event is MIDWAY:
                self._interrupt(reply)
                if reply.stop_short:
                    break
            elif isinstance(event, str):
                self._write_chunk(f"data: {event}\n\n")
            else:
                name = f"event: {event['type']}\n" if "type" in event else ""
                self._write_chunk(f"{name}data: {json.dumps(event)}\n\n")
        self._write_chunk("")

    def _write_chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
