"""A2A's own client, with a login."""

from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, create_client
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Value

from harness.names import unique
from harness.waiting import eventually


def part_of(given):
    if isinstance(given, types.Part):
        return given
    if isinstance(given, str):
        return types.Part(text=given)
    return types.Part(data=ParseDict(given, Value()))


def request_of(*parts, configuration=None, **fields):
    fields = {"message_id": unique("message"), "role": types.Role.ROLE_USER} | fields
    message = types.Message(parts=map(part_of, parts), **fields)
    return types.SendMessageRequest(message=message, configuration=configuration)


def state_of(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def text_of(task):
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)


def approvals_in(task):
    return MessageToDict(task.status.message.parts[1].data)["approvals"]


class A2ACaller:
    """It finds the agent by its card, as it would a stranger's."""

    def __init__(self, plain, streaming):
        self.sdk = plain
        self._streaming = streaming

    @classmethod
    async def of(cls, server, login, agent="desk", version="1.0"):
        http = server[login]
        card = await A2ACardResolver(http, f"{server.url}/a2a/{agent}").get_agent_card()
        [interface] = [i for i in card.supported_interfaces if i.protocol_version == version]
        card.ClearField("supported_interfaces")
        card.supported_interfaces.append(interface)
        configs = (ClientConfig(streaming=each, httpx_client=http) for each in (False, True))
        return cls(*[await create_client(card, config) for config in configs])

    async def send(self, *parts, **fields):
        [reply] = [reply async for reply in self.sdk.send_message(request_of(*parts, **fields))]
        return reply.task

    async def start(self, *parts, **fields):
        return await self.send(*parts, configuration={"return_immediately": True}, **fields)

    def stream(self, *parts, **fields):
        return self._streaming.send_message(request_of(*parts, **fields))

    def subscribe(self, task):
        return self._streaming.subscribe(types.SubscribeToTaskRequest(id=task.id))

    async def get(self, task):
        return await self.sdk.get_task(types.GetTaskRequest(id=task.id))

    async def cancel(self, task):
        return await self.sdk.cancel_task(types.CancelTaskRequest(id=task.id))

    async def list(self, **filters):
        return await self.sdk.list_tasks(types.ListTasksRequest(**filters))

    async def listed(self, count, **filters):
        async def look():
            page = await self.list(**filters)
            return page.total_size == count and [page]

        return (await eventually(look))[0]
