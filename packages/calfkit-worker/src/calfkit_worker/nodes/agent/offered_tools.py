"""A tool as one turn offers it to the model, and the check on a call to it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from calfkit_core.content import transcript
from calfkit_core.content.files import RawFile, files_in
from calfkit_core.content.history import History, raw_messages
from calfkit_core.content.state import State
from calfkit_core.formats.rows import Heartbeat, ToolBinding
from calfkit_core.formats.topics import agent_input
from calfkit_core.formats.wire import ToolCallRef
from calfkit_core.permissions import PermissionPolicy, reads_arguments
from calfkit_worker.contract.actions import Request
from calfkit_worker.nodes.tool.argument_names import ArgumentNames
from calfkit_worker.nodes.tool.arguments import Arguments
from calfkit_worker.nodes.tool.schema_check import SchemaCheck

MESSAGE_AGENT = "message_agent"
HANDOFF_TO_AGENT = "handoff_to_agent"

_PURPOSES = {
    MESSAGE_AGENT: "Ask another agent, and get its answer. It sees only your message.",
    HANDOFF_TO_AGENT: (
        "Pass this conversation to another agent, which then answers in your place. Your other "
        "calls in the same turn are not run."
    ),
}
_PEER_ARGUMENTS = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The agent's name."},
        "message": {"type": "string", "description": "What it needs to know."},
    },
    "required": ["name", "message"],
    "additionalProperties": False,
}
_FILES_ARGUMENT = {
    "type": "array",
    "items": {"type": "integer"},
    "description": "Files of this conversation to show it, by their order. The first is 1.",
}


@dataclass(frozen=True)
class OfferedTool:
    """One tool of a turn. Without a `binding` it is built in, and reaches one of `peers`."""

    definition: ToolDefinition
    arguments: Arguments | SchemaCheck
    binding: ToolBinding | None = None
    is_checked: bool = False
    """A policy or a person will go by a call's arguments."""
    peers: Sequence[str] = ()
    parallel_peers: Container[str] = ()
    names: ArgumentNames | None = None
    files: Sequence[RawFile] = ()
    """Those that a message to a peer may carry."""

    def problem_with(self, args: Mapping[str, Any]) -> str | None:
        try:
            (self.arguments.read if self.is_checked else self.arguments.check)(args)
        except ValueError as error:
            return f"The arguments are not valid: {str(error)[:1000]}"
        if self.binding is None and not args["message"].strip():
            return "The message is blank. Say what the agent needs to know."
        if self.binding is None and args["name"] not in self.peers:
            choices = ", ".join(self.peers) or "none"
            return f"No agent named {args['name']!r:.80} is reachable. Reachable: {choices}."
        if self.files and not all(0 < n <= len(self.files) for n in args.get("files", ())):
            return f"There is no such file. They are numbered 1 to {len(self.files)}."
        return None

    def request(self, call: ToolCallRef) -> Request:
        """Address a call that has no problem."""
        tag = call.tool_call_id
        if (binding := self.binding) is None:
            files = [self.files[int(n) - 1] for n in dict.fromkeys(call.args.get("files", ()))]
            shown = State(message_history=History([transcript.prompt(files)])) if files else None
            return Request(
                topic=agent_input(call.args["name"]),
                state=shown,
                body=call.args["message"],
                parallel=call.args["name"] in self.parallel_peers or None,
                tool_call=call,
                tag=tag,
            )
        if self.is_checked:
            read = self.arguments.read(call.args)
            as_written = to_json(read) == to_json(call.args)
            call = call.model_copy(
                update={"checked": True, "read_as": None if as_written else read}
            )
        return Request(
            topic=binding.topic,
            tool=binding.remote_name or binding.name,
            timeout=binding.timeout,
            shares_state=binding.history or None,
            needs_approval=binding.needs_approval,
            tool_call=call,
            tag=tag,
        )


def offer_tool(
    binding: ToolBinding, policy: PermissionPolicy | None, arguments: Arguments | None = None
) -> OfferedTool:
    names = ArgumentNames(binding.parameters_schema)
    definition = ToolDefinition(
        name=binding.name,
        description=binding.description,
        parameters_json_schema=names.schema,
        strict=binding.strict,
    )
    is_checked = binding.needs_approval or reads_arguments(policy, binding.name)
    checks = arguments or SchemaCheck(binding.parameters_schema)
    return OfferedTool(definition, checks, binding, is_checked, names=names)


def offer_peers(tool: str, peers: Mapping[str, Heartbeat], parallel: Container[str]) -> OfferedTool:
    lines = [
        f"- {name}: {' '.join((heartbeat.description or 'no description').split())}"
        for name, heartbeat in peers.items()
    ]
    description = "\n".join([_PURPOSES[tool], "Agents:", *(lines or ["(none reachable)"])])
    definition = ToolDefinition(
        name=tool, description=description, parameters_json_schema=_PEER_ARGUMENTS
    )
    return OfferedTool(
        definition, SchemaCheck(_PEER_ARGUMENTS), peers=list(peers), parallel_peers=parallel
    )


def with_files(offers: dict[str, OfferedTool], history: History) -> dict[str, OfferedTool]:
    """Let the model choose which files a peer sees, if the conversation has any."""
    offer = offers.get(MESSAGE_AGENT)
    if offer is None or offer.binding:
        return offers
    files = [file for message in raw_messages(history) for file in files_in(message["parts"])]
    if not files:
        return offers
    schema = offer.definition.parameters_json_schema
    schema = schema | {"properties": schema["properties"] | {"files": _FILES_ARGUMENT}}
    definition = replace(offer.definition, parameters_json_schema=schema)
    offer = replace(offer, definition=definition, arguments=SchemaCheck(schema), files=files)
    return {**offers, MESSAGE_AGENT: offer}
