"""The SDK's server. It answers all of 2026-07-28, and whatever needs no stream before that."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

from mcp import types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from pydantic import BaseModel, ValidationError

from calfkit_core.version import __version__
from calfkit_server.errors import Refusal, not_to_be_repeated, refusal_of
from calfkit_server.protocols.decisions import settle
from calfkit_server.protocols.mcp import tools
from calfkit_server.service.access import Access
from calfkit_server.service.events import Completed, Failed, Waiting
from calfkit_server.service.run import Run


@dataclass
class Exchange:
    """One HTTP request, as its handlers and its endpoint share it."""

    access: Access
    refusal: Refusal | None = None
    unanswered: asyncio.Future[Run | types.CallToolResult] | None = None
    """Gives the run that is to be cancelled if the client has left."""

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (refusal := refusal_of(error)) is None:
                raise
            self.refusal = refusal
            raise tools.error_of(refusal) from None


_Context: TypeAlias = ServerRequestContext[Exchange]


class _Paused(BaseModel):
    """A call's `requestState`. It needs no seal, since it opens only what the login may open."""

    run: str
    after: str | None = None
    asked: list[str] = []
    done_with: list[str] = []


class AgentServer(Server[Exchange]):
    """It serves one request, so it needs no start-up, of which a mounted app is not told."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(
            "calfkit",
            version=__version__,
            lifespan=lambda _: nullcontext(exchange),
            get_tool_input_schema=lambda _: tools.INPUT_SCHEMA,
            on_list_tools=_list_tools,
            on_call_tool=_call_tool,
            on_subscriptions_listen=_listen,
        )

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


async def _list_tools(
    ctx: _Context, _: types.PaginatedRequestParams | None
) -> types.ListToolsResult:
    with ctx.lifespan_context.refusing():
        agents = await ctx.lifespan_context.access.agents()
    return types.ListToolsResult(tools=list(map(tools.tool_of, agents)))


async def _listen(
    ctx: _Context, params: types.SubscriptionsListenRequestParams
) -> types.SubscriptionsListenResult:
    with ctx.lifespan_context.refusing():
        changes = await tools.watch_tools(ctx.lifespan_context.access)
    bus = InMemorySubscriptionBus()

    async def announce() -> None:
        async for _ in changes:
            await bus.publish(ToolsListChanged())

    # The handler would acknowledge prompts and resources too.
    wanted = types.SubscriptionFilter(tools_list_changed=params.notifications.tools_list_changed)
    announcing = asyncio.create_task(announce())
    try:
        return await ListenHandler(bus)(ctx, params.model_copy(update={"notifications": wanted}))
    finally:
        announcing.cancel()


async def _call_tool(
    ctx: _Context, call: types.CallToolRequestParams
) -> types.CallToolResult | types.InputRequiredResult:
    exchange, access = ctx.lifespan_context, ctx.lifespan_context.access
    with exchange.refusing():
        paused = None if call.request_state is None else _read(call.request_state)
        finding = asyncio.ensure_future(
            tools.own_run(access, paused.run, call.name) if paused else tools.start(access, call)
        )
        try:
            # A start that is cut half way could leave a run that nobody cancels.
            if not isinstance(run := await asyncio.shield(finding), Run):
                return run
            is_known = paused or tools.is_named(call)
            with nullcontext() if is_known else not_to_be_repeated(run.id):
                return await _follow(ctx, run, paused or _Paused(run=run.id), call.input_responses)
        except asyncio.CancelledError:
            exchange.unanswered = None if tools.is_named(call) else finding
            raise


def _read(state: str) -> _Paused:
    try:
        return _Paused.model_validate_json(state)
    except ValidationError:
        raise Refusal(422, "invalid", "This requestState did not come from this server.") from None


async def _follow(
    ctx: _Context, run: Run, paused: _Paused, answers: Mapping[str, object] | None
) -> types.CallToolResult | types.InputRequiredResult:
    steps = count(1)

    async def report(message: str) -> None:
        await ctx.session.report_progress(next(steps), message=message)

    done_with = list(paused.done_with)
    for approval in paused.asked:
        if isinstance(answer := (answers or {}).get(approval), types.ElicitResult):
            done_with.append(approval)
            if objection := await _decide(ctx.lifespan_context.access, run, approval, answer):
                await report(objection)
    await report(tools.opening_of(run))
    async with aclosing(run.events(paused.after)) as events:
        while not isinstance(event := await anext(events), Completed | Failed):
            if message := tools.progress_of(event):
                await report(message)
            if isinstance(event, Waiting) and tools.takes_forms(ctx.session.client_capabilities):
                forms = {a.id: tools.form_of(a) for a in event.approvals if a.id not in done_with}
                if forms:
                    state = _Paused(run=run.id, after=event.id, asked=[*forms], done_with=done_with)
                    return types.InputRequiredResult(
                        input_requests={**forms}, request_state=state.model_dump_json()
                    )
    return tools.result_of(event, run)


async def _decide(
    access: Access, run: Run, approval: str, answer: types.ElicitResult
) -> str | None:
    """Say why the answer came too late, if it did. The call goes on, since the run does."""
    try:
        if verdict := tools.verdict_of(answer):
            await settle(access, run, approval, verdict)
    except Refusal as refusal:
        if refusal.status not in (404, 409):
            raise
        return refusal.message
    return None
