"""The routes under `/v1`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from starlette.requests import ClientDisconnect

from calfkit_client.control.directory import AgentInfo
from calfkit_server.errors import refusal_of
from calfkit_server.protocols.openai.errors import NO_RETRY, OpenAIError, OpenAIRoute, naming
from calfkit_server.protocols.openai.replies import Completion, Model, ModelList, chunks
from calfkit_server.protocols.openai.requests import CompletionRequest
from calfkit_server.protocols.openai.retries import Attempt
from calfkit_server.protocols.openai.settings import unused_of
from calfkit_server.service.access import Access
from calfkit_server.web.guard import AccessDep
from calfkit_server.web.streams import EventStream, stay_open, unless_gone

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": OpenAIError, "description": "Refused, or with 424 the run failed."},
    503: {"model": OpenAIError, "description": "The broker cannot be used."},
}

router = APIRouter(prefix="/v1", tags=["openai"], route_class=OpenAIRoute, responses=_ERRORS)


@router.get("/models")
async def list_models(access: AccessDep) -> ModelList:
    """The agents that are online, and that this login may call."""
    return ModelList(data=list(map(_model, await access.agents())))


@router.get("/models/{name}")
async def get_model(access: AccessDep, name: str) -> Model:
    return _model(await access.agent(name))


@router.post(
    "/chat/completions",
    response_model=Completion,
    responses={
        200: {"content": {"text/event-stream": {}}, "description": "With `stream`, chunks."}
    },
)
async def create_completion(
    access: AccessDep,
    body: CompletionRequest,
    request: Request,
    idempotency_key: Annotated[str | None, Header(description="The run's id.")] = None,
) -> Response:
    """Run an agent. The run goes on if you leave, and if this server stops."""
    unused, turn = unused_of(body.model_extra or {}), body.turn()
    attempt = None if idempotency_key else await _admit_without_key(access, request)
    stay_open(request)
    starting = access.start(
        body.model,
        turn.prompt,
        id=attempt.run if attempt else idempotency_key,
        conversation=body.conversation,
        history=turn.history,
        instructions=turn.instructions,
        progress=bool(body.stream),
    )
    # If the client has left, its retry may have found no run, and started one.
    run = await (unless_gone(request, starting) if attempt else starting)
    headers = naming(run.id) | ({"x-calfkit-unused": ", ".join(unused)} if unused else {})
    async with _answering(attempt, request) if attempt else nullcontext():
        ending = None if body.stream else await unless_gone(request, run.result())
    if ending is None:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStream(request, chunks(run, with_usage), headers)
    completion = Completion.of(ending, run)
    return Response(completion.model_dump_json(), headers=headers, media_type="application/json")


@asynccontextmanager
async def _answering(attempt: Attempt, request: Request) -> AsyncIterator[None]:
    """Covers the wait for what is sent first, after which an SDK no longer retries."""
    try:
        yield
        await attempt.take_answer()
        if await request.is_disconnected():
            raise ClientDisconnect
    except ClientDisconnect:
        await attempt.leave()
        raise


async def _admit_without_key(access: Access, request: Request) -> Attempt:
    attempt = Attempt(access, await request.body(), request.headers)
    try:
        stay_open(request)
        await access.hub.check_broker()
        await attempt.find_run()
    except Exception as error:
        if (refusal := refusal_of(error)) is None:
            raise
        # This attempt has left no run, so its retry might join that of an earlier request.
        refusal.headers |= NO_RETRY
        raise refusal from None
    return attempt


def _model(agent: AgentInfo) -> Model:
    return Model(id=agent.name, description=agent.description)
