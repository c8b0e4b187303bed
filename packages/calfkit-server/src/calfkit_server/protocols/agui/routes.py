"""`/agui/{name}`. A request that is refused gets a status, and all that follows is an event."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from ag_ui import core
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Request, Response

from calfkit_server.errors import Refusal, refusal_for
from calfkit_server.protocols.agui import interrupts, requests
from calfkit_server.protocols.agui.stream import Translator
from calfkit_server.service.access import Access
from calfkit_server.service.events import Event
from calfkit_server.service.run import Run
from calfkit_server.web.guard import AccessDep
from calfkit_server.web.streams import EventStream, stay_open

router = APIRouter(include_in_schema=False)

_encode = EventEncoder().encode


@router.post("/agui/{name}")
async def run_agent(
    access: AccessDep, name: str, asked: core.RunAgentInput, request: Request
) -> Response:
    access.require_agent(name)
    requests.check_supported(asked)
    stay_open(request)
    if asked.resume:
        access.require_operator()
        requests.check_resume_alone(asked)
    try:
        if asked.resume:
            run, rest = await interrupts.resume(access, name, asked.thread_id, asked.resume)
            return EventStream(request, _follow(asked, run, rest))
        await interrupts.check_none_open(access, name, asked.thread_id, asked.run_id)
    except Refusal as refusal:
        if refusal.status >= 500:
            raise
        # The protocol has any fault with interrupts told as an event.
        return EventStream(request, _refuse(asked, refusal))
    run = await _start(access, name, asked)
    return EventStream(request, _follow(asked, run, run.events()))


async def _start(access: Access, agent: str, asked: core.RunAgentInput) -> Run:
    earlier, new = requests.split(asked)
    if not new:
        return await _rejoin(access, agent, asked)
    prompt = requests.prompt_of(new)
    if any(each.role == "user" for each in earlier):
        await _check_known(access, agent, asked.thread_id)
    return await access.start(
        agent,
        prompt,
        id=asked.run_id,
        conversation=asked.thread_id,
        instructions=requests.instructions_of(asked),
        progress=True,
    )


async def _rejoin(access: Access, agent: str, asked: core.RunAgentInput) -> Run:
    """After a dropped connection, a client's last message is the part of the answer that it has."""
    run = await access.find(asked.run_id)
    if run and (run.agent, run.conversation) == (agent, asked.thread_id):
        return run
    raise Refusal(422, "invalid", "End `messages` with the user's, or give the runId of a run.")


async def _check_known(access: Access, agent: str, thread: str) -> None:
    """The model is shown the history that the agent keeps, so it would know nothing of this one."""
    latest = await anext(access.own_runs(agent, thread, at_once=1), None)
    if (latest and not latest.standing().is_erased) or await access.history(agent, thread):
        return
    raise Refusal(
        409,
        "unknown_thread",
        "The agent keeps each thread's history, and has none for this threadId. Begin it with "
        "no earlier messages.",
    )


async def _follow(
    asked: core.RunAgentInput, run: Run, events: AsyncGenerator[Event, None]
) -> AsyncGenerator[str, None]:
    translator = Translator(asked, run.correlation_id)
    yield _started(asked)
    try:
        async with aclosing(events):
            async for event in events:
                if text := "".join(map(_encode, translator.translate(event))):
                    yield text
                if translator.is_finished:
                    return
    except Exception as error:  # A client takes a stream that simply ends for a success.
        refusal = refusal_for(error)
        yield "".join(map(_encode, translator.fail(refusal.code, refusal.message)))


async def _refuse(asked: core.RunAgentInput, refusal: Refusal) -> AsyncGenerator[str, None]:
    yield _started(asked) + _encode(core.RunErrorEvent(code=refusal.code, message=refusal.message))


def _started(asked: core.RunAgentInput) -> str:
    started = core.RunStartedEvent(
        thread_id=asked.thread_id, run_id=asked.run_id, protocol_version=core.PROTOCOL_VERSION
    )
    return _encode(started)
