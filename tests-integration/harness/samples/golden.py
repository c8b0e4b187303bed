"""Brings the topics of a golden file back."""

import time

from calfkit import Client, ProvisioningConfig
from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.transport import PlainRecord
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport

ONE_PARTITION = ProvisioningConfig(enabled=True, num_partitions=1)


def client_of(records, seconds_later=60):
    """A client of a broker in memory that holds these records, a while after the last of them."""
    shift = max(record["timestamp"] for record in records) / 1000 + seconds_later - time.time()
    transport = MemoryTransport(broker := MemoryBroker(lambda: time.time() + shift))
    for record in records:
        broker.create(Topics(transport, ONE_PARTITION).spec(record["topic"]))
        key, value = record["key"].encode(), record["value"] and record["value"].encode()
        log, offset = broker.logs[record["topic"], 0], record["offset"]
        headers = [(name, text.encode()) for name, text in record.get("headers", ())]
        log.records.append(
            PlainRecord(record["topic"], 0, offset, record["timestamp"], key, value, headers)
        )
        log.end = offset + 1
    return Client(transport, provisioning=ONE_PARTITION, inbox_topic="web")
