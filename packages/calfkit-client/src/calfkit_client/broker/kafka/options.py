"""Checks a user's connection options, and deals them out to aiokafka's clients."""

import copy
import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import AIOKafkaConnection

from calfkit_client.broker.kafka.profile import PROFILES, BrokerProfile
from calfkit_core.limits import DEFAULT_MAX_MESSAGE_BYTES
from calfkit_core.optional import require

CODECS = (None, "gzip", "snappy", "lz4", "zstd")
"""In the order of their numbers in Kafka's protocol."""

_DEFAULT_FETCH_BYTES = 50 * 1024 * 1024
# Azure Event Hubs needs requests to wait 20 s, and forgets a connection that idles for 4 minutes.
_TIMEOUTS = {
    "request_timeout_ms": 20_000,
    "connections_max_idle_ms": 180_000,
    "metadata_max_age_ms": 180_000,
}
_REFUSED = {
    name: advice
    for names, advice in {
        "max_request_size max_partition_fetch_bytes fetch_max_bytes": (
            "Set Client.connect(max_message_bytes=...), which sizes producers and consumers alike."
        ),
        "security_protocol ssl_context sasl_mechanism sasl_plain_username sasl_plain_password": (
            "Pass a faststream.security object as Client.connect(security=...)."
        ),
        "bootstrap_servers": "Pass it as the first argument of Client.connect().",
        "group_id": "Set Worker(group_id=...).",
        "enable_auto_commit auto_commit_interval_ms partition_assignment_strategy partitioner "
        "key_serializer value_serializer key_deserializer value_deserializer transactional_id "
        "group_instance_id loop": "Calfkit's guarantees depend on setting it itself.",
    }.items()
    for name in names.split()
}


@cache
def _parameters(client: type) -> frozenset[str]:
    return frozenset(inspect.signature(client).parameters) - {"topics"}


def check_options(options: Mapping[str, Any], where: str, *clients: type) -> dict[str, Any]:
    known = {name for client in clients for name in _parameters(client)}
    for name in options:
        if name in _REFUSED:
            raise ValueError(f"{where} does not take {name!r}. {_REFUSED[name]}")
        if name not in known:
            close = difflib.get_close_matches(name, known | {"security"}, 1)
            advice = f"Did you mean {close[0]!r}?" if close else "It takes aiokafka's options."
            raise TypeError(f"{where} does not take {name!r}. {advice}")
    if options.get("acks") in (0, "0"):
        raise ValueError("With acks=0 a lost message goes unnoticed. Use 1 or 'all'.")
    if options.get("acks", 1) not in (1, -1, "all"):
        raise ValueError(f"acks is 1 or 'all', not {options['acks']!r}.")
    if (codec := options.get("compression_type")) not in CODECS:
        raise ValueError(f"compression_type is one of {CODECS}, not {codec!r}.")
    return dict(options)


def connection_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a client's settings that are for each of its connections."""
    known = _parameters(AIOKafkaConnection)
    taken = {name: value for name, value in settings.items() if name in known and value is not None}
    return taken | {"max_idle_ms": settings["connections_max_idle_ms"]}


@dataclass(frozen=True)
class KafkaOptions:
    servers: tuple[str, ...]
    chosen_limit: int | None
    profile: BrokerProfile | None
    security: Any = field(repr=False)
    shared: Mapping[str, Any] = field(repr=False)
    producer_only: Mapping[str, Any] = field(default_factory=dict, repr=False)
    consumer_only: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(
        cls, servers: tuple[str, ...], chosen_limit: int | None, broker_kwargs: Mapping[str, Any]
    ) -> "KafkaOptions":
        given = dict(broker_kwargs)
        security, profile = given.pop("security", None), given.pop("broker_profile", None)
        if profile is not None and profile not in PROFILES:
            raise ValueError(f"broker_profile is one of {', '.join(PROFILES)}, not {profile!r}.")
        shared = check_options(given, "Client.connect()", AIOKafkaProducer, AIOKafkaConsumer)
        if (codec := shared.get("compression_type")) not in (None, "gzip"):
            require("cramjam", f"compression_type={codec!r}")
        if security is not None:
            shared |= _security_options(security)
            security = copy.copy(security)
            security.ssl_context = shared["ssl_context"]  # FastStream supplies no default one.
        return cls(servers, chosen_limit, PROFILES.get(profile), security, shared)

    @property
    def max_message_bytes(self) -> int:
        return self.chosen_limit or DEFAULT_MAX_MESSAGE_BYTES

    @property
    def request_timeout(self) -> float:
        return float({**_TIMEOUTS, **self.shared}["request_timeout_ms"]) / 1000

    @cached_property
    def reads_committed(self) -> bool:
        return bool(self.consumer()["isolation_level"] == "read_committed")

    @property
    def patience(self) -> float:
        """Seconds after which to give up on a call that aiokafka would retry for ever."""
        return 2 * self.request_timeout

    def admin(self) -> dict[str, Any]:
        return self._for(AIOKafkaAdminClient)

    def producer(self) -> dict[str, Any]:
        settings = {
            "acks": "all",
            "max_batch_size": min(256 * 1024, self.max_message_bytes),
            **self._for(AIOKafkaProducer),
            **self.producer_only,
            "max_request_size": self.max_message_bytes,
        }
        if settings.get("enable_idempotence") and settings["acks"] == 1:
            raise ValueError("enable_idempotence needs acks='all', not 1.")
        return settings

    def consumer(self) -> dict[str, Any]:
        is_minimal = self.profile and self.profile.is_minimal
        return {
            "isolation_level": "read_uncommitted" if is_minimal else "read_committed",
            **self._for(AIOKafkaConsumer),
            **self.consumer_only,
            **self.fetch_sizes(),
        }

    def fetch_sizes(self) -> dict[str, Any]:
        return {
            "max_partition_fetch_bytes": self.max_message_bytes,
            "fetch_max_bytes": max(self.max_message_bytes, _DEFAULT_FETCH_BYTES),
        }

    def _for(self, client: type) -> dict[str, Any]:
        taken = {name: value for name, value in self.shared.items() if name in _parameters(client)}
        return {"bootstrap_servers": list(self.servers), **_TIMEOUTS, **taken}


def _security_options(security: Any) -> dict[str, Any]:
    parse = require("faststream.kafka.security", "security=").parse_security
    try:
        options: dict[str, Any] = parse(security)
    except NotImplementedError:
        raise TypeError(
            f"security= takes an object from faststream.security, not {type(security).__name__}."
        ) from None
    if options["security_protocol"].endswith("SSL") and options["ssl_context"] is None:
        from aiokafka.helpers import create_ssl_context

        options["ssl_context"] = create_ssl_context()
    return options
