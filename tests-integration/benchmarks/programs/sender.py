"""Writes clock readings to a topic with bare aiokafka, a given number of seconds apart."""

import asyncio
import sys
import time

from aiokafka import AIOKafkaProducer


async def main(address, topic, count, gap):
    async with AIOKafkaProducer(bootstrap_servers=address) as producer:
        for _ in range(int(count)):
            await producer.send_and_wait(topic, b"%f" % time.monotonic(), partition=0)
            await asyncio.sleep(float(gap))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
