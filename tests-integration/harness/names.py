"""Names and ports that no other test is using."""

import random
import secrets
import socket

_handed_out = set()


def unique(prefix):
    """A name that suits a node, a topic or a group."""
    return f"{prefix}_{secrets.token_hex(4)}"


def free_port():
    """A port below the range of outgoing connections, so it stays free while its server is down."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _handed_out:
            _handed_out.add(port)
            return port
