"""The contenders whose caller shares their process. Each line on the port asks for some load."""

import asyncio
import json
import sys
from functools import partial

from pydantic_ai import Agent, Tool, direct
from pydantic_ai.messages import ModelRequest, ToolReturnPart
from pydantic_ai.models import ModelRequestParameters

from benchmarks.load import keep_busy
from benchmarks.programs.work import INSTRUCTIONS, fetch, openai_model


def floor(model):
    parameters = ModelRequestParameters(function_tools=[Tool(fetch).tool_def])
    ask = partial(direct.model_request, model, model_request_parameters=parameters)

    async def run():
        prompt = ModelRequest.user_text_prompt("rounds=1", instructions=INSTRUCTIONS)
        [call] = (first := await ask([prompt])).tool_calls
        result = ToolReturnPart("fetch", await fetch(**call.args_as_dict()), call.tool_call_id)
        assert (await ask([prompt, first, ModelRequest([result])])).text == "Done."

    return run


def agent(model, tool=fetch, **options):
    plain = Agent(model, name="bench", instructions=INSTRUCTIONS, tools=[tool], **options)

    async def run():
        assert (await plain.run("rounds=1")).output == "Done."

    return run


def dbos(model, database):
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": database, "enable_otlp": False})
    run = DBOS.workflow()(agent(model, DBOS.step()(fetch), capabilities=[DBOSDurability()]))
    DBOS.launch()
    return run


async def main(name, port, url, *arguments):
    run = {"floor": floor, "agent": agent, "dbos": dbos}[name](openai_model(url), *arguments)

    async def serve(reader, writer):
        try:
            took = await keep_busy(run, *json.loads(await reader.readline()))
            writer.write(json.dumps(took).encode())
        finally:
            writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", int(port))
    print("Taking load.")
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
