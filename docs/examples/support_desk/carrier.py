"""Plays the carrier, which knows nothing of Calfkit: it writes a record about a lost parcel."""

import asyncio
import json
import os

from aiokafka import AIOKafkaProducer


async def main() -> None:
    parcel = {"order": "B-1", "customer": "bo", "status": "lost"}
    address = os.environ.get("CALFKIT_MESH_URL", "localhost:9092")
    async with AIOKafkaProducer(bootstrap_servers=address) as producer:
        await producer.send_and_wait("parcels", json.dumps(parcel).encode(), key=b"B-1")


if __name__ == "__main__":
    asyncio.run(main())
