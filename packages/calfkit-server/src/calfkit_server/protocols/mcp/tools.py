"""An agent as a tool, and its run as that tool's progress, questions and result."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any
from urllib.parse import quote

from mcp import MCPError, types
from pydantic import ValidationError

from calfkit_client.control.directory import AgentInfo
from calfkit_core.content.parts import explain
from calfkit_server.errors import Refusal, not_found
from calfkit_server.protocols.decisions import Verdict, answer_schema, question
from calfkit_server.service import events
from calfkit_server.service.access import Access
from calfkit_server.service.run import Run
from calfkit_server.service.views import Approval, File
from calfkit_server.web.requests import Attachment, Body, file_part

_LOOK_EVERY = 1.0

# Written out, since the models of some hosts take neither `$ref` nor `anyOf`.
INPUT_SCHEMA = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "What to ask the agent, in full."},
        "conversation": {
            "type": "string",
            "description": "Any name. The agent remembers the earlier calls that had this name.",
        },
        "id": {
            "type": "string",
            "description": (
                "Usually left out. A unique name for a long task, which then goes on if this "
                "call is cut off. Make the very same call again to get its answer."
            ),
        },
        "files": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {
                    "media_type": {"type": "string", "description": "Such as image/png."},
                    "data": {"type": "string", "description": "The bytes, in base64."},
                },
                "required": ["media_type", "data"],
            },
        },
    },
    "required": ["prompt"],
    "additionalProperties": False,
}


class _Arguments(Body):
    prompt: str
    conversation: str | None = None
    id: str | None = None
    files: list[Attachment] | None = None


def tool_of(agent: AgentInfo) -> types.Tool:
    description = agent.description or f"Ask the agent {agent.name}."
    return types.Tool(name=agent.name, description=description, input_schema=INPUT_SCHEMA)


async def watch_tools(access: Access) -> AsyncGenerator[None, None]:
    """Return a generator that yields each time that the caller's tools have changed from now."""

    def look() -> dict[str, str | None]:
        online = access.connection.directory.live("agent").items()
        return {name: agent.description for name, agent in online if access.caller.may_call(name)}

    async def changes(known: dict[str, str | None]) -> AsyncGenerator[None, None]:
        while True:
            # An agent that dies says nothing, so there is no event to wait for.
            await asyncio.sleep(_LOOK_EVERY)
            if known != (known := look()):
                yield

    await access.agents()
    return changes(look())


def is_named(call: types.CallToolRequestParams) -> bool:
    """Whether its caller gave the run an id, by which it outlives the call."""
    return bool((call.arguments or {}).get("id"))


async def start(
    access: Access, call: types.CallToolRequestParams, id_prefix: str | None = None
) -> Run | types.CallToolResult:
    """What the calling model could put right is a result. Other refusals are raised."""
    try:
        given = _arguments_of(call.arguments or {})
        files = [file_part(file.media_type, file.data) for file in given.files or ()]
        return await access.start(
            call.name,
            [given.prompt, *files],
            id=given.id or None,
            id_prefix=id_prefix,
            conversation=given.conversation or None,
        )
    except Refusal as refusal:
        if refusal.status not in (409, 413, 422, 424):
            raise
        if refusal.status == 422:
            await access.agent(call.name)
        return types.CallToolResult(content=[_text(refusal.message)], is_error=True)


async def own_run(access: Access, id: str, agent: str | None = None) -> Run:
    """Find the run of a call that goes on. Not even an operator goes on with another's."""
    run = await access.run(id)
    if not access.scope.owns(run.correlation_id) or agent not in (None, run.agent):
        raise not_found("run", id)
    return run


def _arguments_of(given: Mapping[str, Any]) -> _Arguments:
    try:
        return _Arguments.model_validate(given)
    except ValidationError as error:
        message = f"The arguments are not valid. {explain(error):.500}."
        raise Refusal(422, "invalid", message) from None


def error_of(refusal: Refusal) -> MCPError:
    code = types.INTERNAL_ERROR if refusal.status in (429, 503) else types.INVALID_PARAMS
    return MCPError(code, refusal.message, {"code": refusal.code})


def opening_of(run: Run) -> str:
    return f"The run is {run.id}."


def progress_of(event: events.Event) -> str | None:
    match event:
        case events.ToolCall():
            return f"{event.agent} calls {event.name}."
        case events.ToolResult():
            outcome = {"success": "has answered", "failed": "has failed", "denied": "was denied"}
            return f"{event.name} {outcome[event.outcome]}."
        case events.Handoff():
            return f"{event.agent} hands over to {event.target}."
        case events.Waiting():
            return "Waiting for an approval."
    return None


def takes_forms(capabilities: types.ClientCapabilities | None) -> bool:
    modes = capabilities.elicitation if capabilities else None
    # One that names no mode means forms.
    return modes is not None and (modes.form is not None or modes.url is None)


def form_of(approval: Approval) -> types.ElicitRequest:
    # A form's fields are flat, so it cannot hold other arguments.
    schema = answer_schema(approval.model_copy(update={"is_editable": False}))
    form = types.ElicitRequestFormParams(message=question(approval), requested_schema=schema)
    return types.ElicitRequest(params=form)


def verdict_of(answer: types.ElicitResult) -> Verdict | None:
    """`None` if the form was dismissed, which leaves the approval to someone else."""
    if answer.action == "cancel":
        return None
    return Verdict.read(answer.content) if answer.action == "accept" else Verdict(approved=False)


def result_of(ending: events.Ending, run: Run) -> types.CallToolResult:
    facts = ending.model_dump(mode="json", include={"usage"}) | {"id": run.id}
    if isinstance(ending, events.Failed):
        meta = {"calfkit/run": facts | {"error_type": ending.error.type}}
        text = _text(f"{ending.error.message} (Run {run.id})")
        return types.CallToolResult(content=[text], is_error=True, _meta=meta)
    content = [_block(file, run, number) for number, file in enumerate(ending.files)]
    if ending.text or not content:
        content.insert(0, _text(ending.text or ""))
    result = types.CallToolResult(content=content, _meta={"calfkit/run": facts})
    if not isinstance(ending.output, str | None):
        output = ending.model_dump(mode="json", include={"output"})["output"]
        # Before 2026 it had to be an object, and hosts still expect one.
        result.structured_content = output if isinstance(output, dict) else {"result": output}
    return result


def _text(text: str) -> types.TextContent:
    return types.TextContent(type="text", text=text)


def _block(file: File, run: Run, number: int) -> types.ContentBlock:
    media_type = file.media_type
    if file.data is None:
        return types.ResourceLink(name=f"file-{number}", uri=file.uri or "", mime_type=media_type)
    if media_type.startswith("image/"):
        return types.ImageContent(data=file.data, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=file.data, mime_type=media_type)
    uri = f"calfkit://runs/{quote(run.id, safe='')}/files/{number}"
    blob = types.BlobResourceContents(uri=uri, mime_type=media_type, blob=file.data)
    return types.EmbeddedResource(resource=blob)
