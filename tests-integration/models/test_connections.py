"""The pool of connections that a model client uses while a worker hosts it."""

import asyncio
import gzip
import json
import re
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from pydantic_ai import ModelRequest, exceptions
from pydantic_ai.direct import model_request

from calfkit.providers import OpenAIModelClient
from harness import eventually
from harness.names import free_port
from harness.provider import APIS, Gate, Reply

KEY = "sk-of-the-test"
CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi."}}
ANSWER = json.dumps({"id": "1", "object": "chat.completion", "model": "m", "choices": [CHOICE]})


def response(body=None, *headers):
    body = body or ANSWER.encode()
    lines = b"HTTP/1.1 200 OK", b"content-type: application/json", *headers
    return b"\r\n".join([*lines, b"content-length: %d" % len(body), b"", body])


class RawServer:
    """Answers every request with the same bytes, and notes what it was sent."""

    def __init__(self, answer, hangs_up, gate):
        self.heads, self.connections, self.open = [], 0, 0
        self._answer, self._hangs_up, self._gate = answer, hangs_up, gate

    async def serve(self, reader, writer):
        self.connections += 1
        self.open += 1
        with suppress(EOFError, OSError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                self.heads.append(head.decode().lower())
                if self._gate:
                    await self._gate.wait()
                writer.write(self._answer)
                if self._hangs_up:
                    break
        writer.close()
        self.open -= 1


@asynccontextmanager
async def serving(answer, *, hangs_up=False, gate=None, tls=None):
    raw = RawServer(answer, hangs_up, gate)
    server = await asyncio.start_server(raw.serve, "127.0.0.1", 0, backlog=500, ssl=tls)
    async with server:
        raw.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield raw


def self_signed(path, address):
    """Write a certificate for this address, with its key, and return a server's context for it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, hour = datetime.now(UTC), timedelta(hours=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - hour, now + hour)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]), False)
        .sign(key, hashes.SHA256())
    )
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    path.write_bytes(certificate.public_bytes(Encoding.PEM) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def client_of(address, scheme="http", **settings):
    url = f"{scheme}://{address}/v1"
    return OpenAIModelClient("m", base_url=url, api_key=KEY, max_retries=0, **settings)


async def ask(client, prompt="Hello"):
    return (await model_request(client, [ModelRequest.user_text_prompt(prompt)])).text


async def test_every_connection_of_a_burst_is_used_again_and_closed_at_the_end():
    async with serving(response(), gate=asyncio.Barrier(120)) as server:
        async with client_of(server.address, timeout=150) as client:
            for _ in range(2):
                assert set(await asyncio.gather(*(ask(client) for _ in range(120)))) == {"Hi."}
        assert server.connections == 120
        await eventually(lambda: server.open == 0)


@pytest.mark.parametrize(
    "answer",
    [
        response(gzip.compress(ANSWER.encode()), b"content-encoding: gzip"),
        response(None, b"x-trace: " + b"a" * 20_000),
        b"HTTP/1.0 200 OK\r\ncontent-type: application/json\r\n\r\n" + ANSWER.encode(),
    ],
    ids=["gzip", "long header", "no length"],
)
async def test_unusual_answer_is_read(answer):
    async with serving(answer, hangs_up=True) as server, client_of(server.address) as client:
        assert await ask(client, "words " * 300_000) == "Hi."


@pytest.mark.parametrize(
    "answer", [b"", b"SSH-2.0-OpenSSH\r\n\r\n", response()[:-9]], ids=["none", "not HTTP", "half"]
)
async def test_broken_answer_may_pass_is_no_timeout_and_shows_no_key(host, answer):
    async with serving(answer, hangs_up=True) as server:
        report = await host.fault(client_of(server.address))
    assert report.retryable
    assert not re.search(f"(?i)timed out|timeout|{KEY}", report.model_dump_json())


async def test_refused_connection_is_a_connection_error():
    with pytest.raises(exceptions.ModelConnectionError) as raised:
        async with client_of(f"127.0.0.1:{free_port()}") as client:
            await ask(client)
    assert not isinstance(raised.value, exceptions.ModelTimeoutError)


async def test_certificate_is_trusted_through_ssl_cert_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(path := tmp_path / "server.pem"))
    async with serving(response(), tls=self_signed(path, "127.0.0.1")) as server:
        async with client_of(server.address, "https") as client:
            assert [await ask(client), await ask(client)] == ["Hi.", "Hi."]
        assert server.connections == 1


@pytest.mark.parametrize(
    ("address", "why"), [("127.0.0.1", "self.signed"), ("127.0.0.2", "IP address mismatch")]
)
async def test_bad_certificate_is_refused_as_such(host, tmp_path, monkeypatch, address, why):
    tls = self_signed(path := tmp_path / "server.pem", address)
    if "mismatch" in why:
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
    async with serving(response(), tls=tls) as server:
        report = await host.fault(client_of(server.address, "https"))
    assert re.search(f"certificate verify failed: {why}", report.message)
    assert server.heads == [] and KEY not in report.model_dump_json()


async def test_server_that_never_reads_a_large_request_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        async with client_of(f"127.0.0.1:{deaf.getsockname()[1]}", timeout=0.2) as client:
            with pytest.raises(exceptions.ModelTimeoutError):
                await ask(client, "words " * 3_000_000)


async def test_login_in_the_url_is_sent_as_a_header():
    async with serving(response()) as server, client_of(f"ada:pw@{server.address}") as client:
        assert await ask(client) == "Hi."
    assert "authorization: basic " in server.heads[0]


async def test_proxy_of_the_environment_is_used(monkeypatch):
    behind = f"127.0.0.1:{free_port()}"
    async with serving(response()) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.address}")
        async with client_of(behind) as client:
            assert await ask(client) == "Hi."
    assert proxy.heads[0].startswith(f"post http://{behind}/v1/")


@pytest.mark.parametrize("api", APIS)
async def test_client_is_shared_by_event_loops_and_outlives_each(provider, api):
    gate = Gate()
    provider.script = [Reply("Here.", gate=gate), Reply("There."), Reply("Again.")]
    client = provider.client(api)

    async def enter_and_ask():
        async with client:
            return await ask(client)

    here = asyncio.create_task(enter_and_ask())
    await gate.reached()
    assert await asyncio.to_thread(asyncio.run, enter_and_ask()) == "There."
    gate.open()
    assert await here == "Here."
    assert await enter_and_ask() == "Again."
