"""Two requests that aiokafka lacks: Metadata with topic ids, and IncrementalAlterConfigs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v1, MetadataRequest_v4
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    TaggedFields,
)

from calfkit_client.broker.transport import TopicInfo

_TOPIC_RESOURCE, _SET = 2, 0
_NAME = String("utf-8")
_TEXT = CompactString("utf-8")
_NODES = CompactArray(Int32)
_TAGS = ("tags", TaggedFields)
_TOPIC_ID = ("id", Schema(("high", Int64), ("low", Int64)))
_BROKER = ("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS
_PARTITION = (
    *(("error_code", Int16), ("partition", Int32), ("leader", Int32), ("leader_epoch", Int32)),
    *(("replicas", _NODES), ("isr", _NODES), ("offline_replicas", _NODES), _TAGS),
)
_TOPIC = (
    *(("error_code", Int16), ("topic", _TEXT), _TOPIC_ID, ("is_internal", Boolean)),
    *(("partitions", CompactArray(*_PARTITION)), ("authorized_operations", Int32), _TAGS),
)


class _Response10(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(*_BROKER)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", CompactArray(*_TOPIC)),
        ("authorized_operations", Int32),
        _TAGS,
    )


class _Request10(RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    FLEXIBLE_VERSION = True
    RESPONSE_TYPE = _Response10
    SCHEMA = Schema(
        ("topics", CompactArray(_TOPIC_ID, ("topic", _TEXT), _TAGS)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        _TAGS,
    )


class TopicsRequest(Request[MetadataRequest_v1 | MetadataRequest_v4 | _Request10]):  # type: ignore[misc]
    """Asks about these topics, or with `None` about all, without causing any to be created."""

    API_KEY = 3

    def __init__(self, topics: Sequence[str] | None) -> None:
        self._topics = topics

    def build(self, version: Any) -> Any:
        if version is MetadataRequest_v1:
            return version(None)  # This one cannot name a topic without asking to create it.
        if version is MetadataRequest_v4:
            return version(self._topics, False)
        named: Any = None if self._topics is None else [((0, 0), name, {}) for name in self._topics]
        return version(named, False, False, False, {})


class _SettingsResponse(Response):  # type: ignore[misc]
    API_KEY = 44
    API_VERSION = 0
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("results", Array(("code", Int16), ("reason", _NAME), ("type", Int8), ("name", _NAME))),
    )


class _SettingsRequest(RequestStruct):  # type: ignore[misc]
    API_KEY = 44
    API_VERSION = 0
    RESPONSE_TYPE = _SettingsResponse
    _CHANGES = Array(("name", _NAME), ("operation", Int8), ("value", _NAME))
    SCHEMA = Schema(
        ("resources", Array(("type", Int8), ("name", _NAME), ("configs", _CHANGES))),
        ("validate_only", Boolean),
    )


class SettingsRequest(Request[_SettingsRequest]):  # type: ignore[misc]
    """Changes some of a topic's settings. aiokafka's own request would reset all the others."""

    API_KEY = 44

    def __init__(self, topic: str, settings: Mapping[str, str]) -> None:
        self._resource = _TOPIC_RESOURCE, topic, [(k, _SET, v) for k, v in settings.items()]

    def build(self, version: Any) -> Any:
        return version([self._resource], False)


@dataclass(frozen=True, slots=True)
class TopicLayout:
    info: TopicInfo
    leaders: dict[int, int]
    """The broker of each partition that has one."""
    is_whole: bool
    """Every partition has a leader, and all its replicas in sync."""


@dataclass(frozen=True, slots=True)
class Metadata:
    cluster_id: str | None
    brokers: dict[int, str]
    """The address of each broker that is up."""
    topics: dict[str, TopicLayout]
    errors: dict[str, int]

    @classmethod
    def of(cls, response: Any) -> "Metadata":
        fields = response.to_object()
        brokers = {broker["node_id"]: _address(broker) for broker in fields["brokers"]}
        errors = {t["topic"]: t["error_code"] for t in fields["topics"] if t["error_code"]}
        topics = {t["topic"]: _layout(t, brokers) for t in fields["topics"] if t["partitions"]}
        return cls(fields.get("cluster_id"), brokers, topics, errors)


def _address(broker: dict[str, Any]) -> str:
    host, port = broker["host"].strip("[]"), broker["port"]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _layout(topic: dict[str, Any], brokers: dict[int, str]) -> TopicLayout:
    partitions, halves = topic["partitions"], topic.get("id", {}).values()
    topic_id = "".join(f"{half % 2**64:016x}" for half in halves) if any(halves) else None
    info = TopicInfo(len(partitions), len(partitions[0]["replicas"]), topic_id)
    leaders = {p["partition"]: p["leader"] for p in partitions if p["leader"] in brokers}
    is_whole = all(
        p["leader"] in brokers and set(p["replicas"]) <= set(p["isr"]) for p in partitions
    )
    return TopicLayout(info, leaders, is_whole)
