"""Brings the topics of a golden file back, and gives a broker's topics in that form."""

import time
from dataclasses import replace

from calfkit import Client, ProvisioningConfig
from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.transport import PlainRecord
from calfkit_client.client import connection_of
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport

ONE_PARTITION = ProvisioningConfig(enabled=True, num_partitions=1)


def client_of(records, seconds_later=60, namespace=""):
    """A client of a broker in memory that holds these records, a while after the last of them."""
    shift = max(record["timestamp"] for record in records) / 1000 + seconds_later - time.time()
    transport = MemoryTransport(broker := MemoryBroker(lambda: time.time() + shift))
    for record in records:
        plain = record["topic"].removeprefix(f"{namespace}.")
        broker.create(replace(Topics(transport, ONE_PARTITION).spec(plain), name=record["topic"]))
        key, value = record["key"].encode(), record["value"] and record["value"].encode()
        log, offset = broker.logs[record["topic"], 0], record["offset"]
        headers = [(name, text.encode()) for name, text in record.get("headers", ())]
        log.records.append(
            PlainRecord(record["topic"], 0, offset, record["timestamp"], key, value, headers)
        )
        log.end = offset + 1
    return Client(transport, provisioning=ONE_PARTITION, inbox_topic="web", namespace=namespace)


def empty_client(namespace=""):
    """Its broker's clock stands still, so the ids that derive from times are always the same."""
    transport = MemoryTransport(MemoryBroker(lambda: 1_800_000_000.0))
    return Client(transport, provisioning=ONE_PARTITION, inbox_topic="web", namespace=namespace)


def records_of(client):
    return [
        {
            "topic": record.topic,
            "offset": record.offset,
            "timestamp": record.timestamp,
            "key": (record.key or b"").decode(),
            "value": record.value and record.value.decode(),
            "headers": [[name, data.decode()] for name, data in record.headers],
        }
        for log in connection_of(client).broker.broker.logs.values()
        for record in log.records
    ]


def in_topic(records, topic):
    return [record for record in records if record["topic"] == topic]
