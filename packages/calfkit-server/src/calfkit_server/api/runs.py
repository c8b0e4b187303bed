"""Starting, following, cancelling and resuming a run."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import Field, StrictBool

from calfkit_client.runs.prompts import Prompt
from calfkit_server.errors import not_to_be_repeated, refusal_of
from calfkit_server.limits import MAX_ID_CHARS
from calfkit_server.service.events import Ending, Event
from calfkit_server.service.run import Run
from calfkit_server.service.views import RunState
from calfkit_server.web.guard import AccessDep
from calfkit_server.web.paths import IdRoute
from calfkit_server.web.replies import error_of
from calfkit_server.web.requests import Attachment, Body, file_part
from calfkit_server.web.streams import EventStream, sse, stay_open, unless_gone

router = APIRouter(tags=["runs"], route_class=IdRoute)

_Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARS)]
_ENDED: dict[int | str, dict[str, Any]] = {
    200: {"model": RunState, "description": "With `wait`, the run has ended, well or not."}
}


class Waitable(Body):
    wait: StrictBool = Field(default=False, description="Answer only when the run has ended.")


class StartRequest(Waitable):
    prompt: str | list[str | Attachment]
    conversation: _Id | None = None
    id: _Id | None = Field(default=None, description="With one, a retry joins the first run.")
    progress: StrictBool | None = Field(
        default=None, description="Stream the text as it is written. Default: unless `wait`."
    )

    def content(self) -> Prompt:
        if isinstance(self.prompt, str):
            return self.prompt
        return [p if isinstance(p, str) else file_part(p.media_type, p.data) for p in self.prompt]


@router.post("/agents/{name}/runs", status_code=202, responses=_ENDED)
async def start_run(
    access: AccessDep,
    name: str,
    body: StartRequest,
    request: Request,
    response: Response,
    idempotency_key: Annotated[str | None, Header(description="Stands in for `id`.")] = None,
) -> RunState:
    """Start a run. It goes on if you leave, and if this server stops."""
    if body.wait:
        stay_open(request)
    id = body.id or idempotency_key
    run = await access.start(
        name,
        body.content(),
        id=id,
        conversation=body.conversation,
        progress=not body.wait if body.progress is None else body.progress,
    )
    with nullcontext() if id else not_to_be_repeated(run.id):
        return await _answer(run, body.wait, request, response)


@router.get(
    "/runs/{id:path}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}, "description": "Server-sent events."}},
)
async def follow_run(
    access: AccessDep,
    id: str,
    request: Request,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """The run's steps from its first, or from after `Last-Event-ID`, and then how it ended."""
    stay_open(request)
    events = (await access.run(id)).events(last_event_id)
    return EventStream(request, _framed(events, last_event_id))


@router.post("/runs/{id:path}/cancel", status_code=202)
async def cancel_run(access: AccessDep, id: str) -> RunState:
    """Ask every worker to stop the run. A run that has failed can then not be resumed."""
    run = await access.run(id)
    await run.cancel()
    return await run.state()


@router.post("/runs/{id:path}/resume", status_code=202, responses=_ENDED)
async def resume_run(
    access: AccessDep, id: str, request: Request, response: Response, body: Waitable | None = None
) -> RunState:
    """Go on with a failed run from the step that failed."""
    if waits := bool(body and body.wait):
        stay_open(request)
    return await _answer(await access.resume(id), waits, request, response)


@router.get("/runs/{id:path}")
async def get_run(access: AccessDep, id: str) -> RunState:
    return await (await access.run(id)).state()


async def _answer(run: Run, waits: bool, request: Request, response: Response) -> RunState:
    if not waits:
        return await run.state() if run.has_ended else run.accepted()
    response.status_code = 200
    return run.ended(await unless_gone(request, run.result()))


async def _framed(
    events: AsyncGenerator[Event, None], after: str | None
) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(events):
            async for event in events:
                if not (isinstance(event, Ending) and event.id == after):
                    yield sse(event.model_dump_json(), event=event.type, id=event.id)
    except Exception as error:
        if (refusal := refusal_of(error)) is None:
            raise
        yield sse(error_of(refusal).model_dump_json(), event="error")
