"""The model and the tool that every contender uses."""

import asyncio
import time

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from calfkit import Sleep

INSTRUCTIONS = "You are a helpful AI assistant."


def openai_model(url):
    return OpenAIChatModel("gpt-4.1", provider=OpenAIProvider(base_url=url, api_key="unused"))


async def fetch(size: int) -> str:
    """Fetch a page of this size."""
    return "x" * size


async def fetch_tomorrow(size: int) -> Sleep:
    """Fetch a page of this size, in a day."""
    return Sleep(24 * 3600, await fetch(size))


class FreeModel(Model):
    """Follows the endpoint's `rounds=`, `size=` and `delay=` without building a request."""

    model_name = "free"
    system = "free"

    def prepare_messages(self, messages, *parameters):
        return messages

    async def request(self, messages, model_settings, model_request_parameters):
        script = dict(word.split("=") for word in messages[0].parts[-1].content.split())
        if delay := float(script.get("delay", 0)):
            print("Asked at", time.monotonic())
            await asyncio.sleep(delay)
        if len(messages) // 2 >= int(script.get("rounds", 1)):
            return ModelResponse([TextPart("Done.")])
        tool = model_request_parameters.function_tools[0].name
        return ModelResponse([ToolCallPart(tool, {"size": int(script.get("size", 8))})])
