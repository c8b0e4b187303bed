"""A worker whose agent labels the records of a topic. Its one argument is a JSON object."""

import asyncio
import json
import random
import sys

from pydantic_ai.messages import ModelResponse, TextPart

from benchmarks.programs.work import FreeModel
from calfkit import Agent, Client, Start, Worker


class SlowModel(FreeModel):
    """Takes up to twice `seconds`, so that runs which overlap end out of order."""

    def __init__(self, seconds):
        super().__init__()
        self._seconds = seconds

    async def request(self, messages, model_settings, model_request_parameters):
        await asyncio.sleep(random.uniform(0, 2 * self._seconds))
        return ModelResponse([TextPart("Done.")])


async def prompt_from(record):
    return Start("Label it.", deps=record.json())


async def publish_as(ctx):
    return {"n": ctx.deps["n"], "label": ctx.output}


async def main(address, name, seconds, ordered=True):
    agent = Agent(
        name,
        model_client=SlowModel(seconds),
        subscribe_topics=f"{name}.orders",
        prompt_from=prompt_from,
        ordered=ordered,
        publish_topic=f"{name}.labels",
        publish_as=publish_as,
    )
    async with Client.connect(address) as client:
        worker = Worker(client, [agent], 32)
        worker.after_startup(lambda ctx: print("ready"))
        await worker.run()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
