"""A2A's methods, for one request. A task is a run, so there is nothing to store."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from starlette.requests import Request

from calfkit_core.ids import derive_id
from calfkit_server.errors import Refusal, refusal_for
from calfkit_server.limits import BROKER_PATIENCE
from calfkit_server.protocols.a2a import answers, listing, parts, tasks
from calfkit_server.service.access import Access
from calfkit_server.service.run import Run
from calfkit_server.web.streams import stay_open

_NO_PUSH = "There are no push notifications. Subscribe to the task, or poll it."


class Handler(RequestHandler):
    def __init__(self, access: Access, agent: str, request: Request) -> None:
        self.refusal: Refusal | None = None
        """One whose HTTP status tells a client whether to try again."""
        self._access = access
        self._agent = agent
        self._request = request

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        with self._serving(params):
            if params.configuration.return_immediately:
                return tasks.task_of(await (await self._send(params)).state())
            stay_open(self._request)
            return tasks.task_of(await tasks.pause_or_end(await self._send(params)))

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with self._serving(params):
            stay_open(self._request)
            run = await self._send(params)
            yield tasks.task_of(shown := tasks.working(run))
            async with aclosing(tasks.updates(run, shown, pauses=True)) as updates:
                async for update in updates:
                    yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with self._serving(params):
            stay_open(self._request)
            run = await self._find(params.id)
            if (shown := await run.state()).status in tasks.ENDED:
                raise errors.UnsupportedOperationError("The task has ended. Get it instead.")
            yield tasks.task_of(shown)
            async with aclosing(tasks.updates(run, shown, pauses=False)) as updates:
                async for update in updates:
                    yield update

    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with self._serving(params):
            return tasks.task_of(await (await self._find(params.id)).state())

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with self._serving(params):
            return await listing.page_of(self._access, self._agent, params)

    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with self._serving(params):
            run = await self._find(params.id)
            if (state := await run.state()).status not in tasks.ENDED:
                await run.cancel()
                state = tasks.working(run)
                with suppress(TimeoutError):  # With no worker to end it, it is still working.
                    async with asyncio.timeout(BROKER_PATIENCE):
                        state = run.ended(await run.result())
            if state.status in ("completed", "failed"):
                raise errors.TaskNotCancelableError(f"The task has already {state.status}.")
            return tasks.task_of(state)

    async def _refuse_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError(_NO_PUSH)

    on_create_task_push_notification_config = _refuse_push
    on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = _refuse_push
    on_delete_task_push_notification_config = _refuse_push

    async def on_get_extended_agent_card(
        self, params: types.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card. The plain one has all.")

    async def _send(self, params: types.SendMessageRequest) -> Run:
        message = params.message
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError(_NO_PUSH)
        parts.check_output_modes(params.configuration.accepted_output_modes)
        if message.role != types.Role.ROLE_USER:
            raise errors.InvalidParamsError("Send a message with the user's role.")
        return await (self._answer if message.task_id else self._start)(message)

    async def _start(self, message: types.Message) -> Run:
        prompt = list(map(parts.piece_of, message.parts))
        # A client may pass one message on to several agents, or number those of each context.
        id = "a2a-" + derive_id(self._agent, message.context_id, message.message_id)
        conversation = message.context_id or id
        if references := set(message.reference_task_ids):
            known = self._access.own_runs(self._agent, conversation)
            if not references <= {run.correlation_id async for run in known}:
                raise errors.UnsupportedOperationError(
                    "The agent sees only the tasks of this contextId. Refer to no others."
                )
        return await self._access.start(
            self._agent, prompt, id=id, conversation=conversation, progress=True
        )

    async def _answer(self, message: types.Message) -> Run:
        run = await self._find(message.task_id)
        if message.context_id not in ("", tasks.context_of(run)):
            raise errors.InvalidParamsError("The task has another contextId. Leave it out.")
        refusal = errors.UnsupportedOperationError(
            "This task takes no messages. To go on, send its contextId with no taskId."
        )
        if not self._access.caller.operator:
            raise refusal
        try:
            await answers.pass_on(self._access, run, message)
        except errors.InvalidParamsError:
            if run.has_ended:
                raise refusal from None
            raise
        return run

    async def _find(self, task_id: str) -> Run:
        run = await self._access.find(task_id)
        if run is None or run.agent != self._agent:
            raise errors.TaskNotFoundError(f"There is no task {task_id!r:.220} for this login.")
        return run

    @contextmanager
    def _serving(self, params: Any) -> Iterator[None]:
        """Check a request, and put each error in A2A's form. The SDK would send any one's words."""
        try:
            validate_proto_required_fields(params)
            if params.tenant:
                raise errors.InvalidParamsError("Leave `tenant` out. The login says who you are.")
            yield
        except errors.A2AError:
            raise
        except Exception as error:
            refusal = refusal_for(error)
            data = {"code": refusal.code}
            if refusal.status < 500 and refusal.status != 429:
                raise errors.InvalidParamsError(refusal.message, data) from None
            self.refusal = refusal
            raise errors.InternalError(refusal.message, data) from None
