"""A tool as one turn offers it to the model, and the check on a call to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jsonschema import Draft202012Validator, exceptions, validators
from pydantic_ai.tools import ToolDefinition
from referencing import Registry

from calfkit_core.formats.rows import Heartbeat, ToolBinding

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


@dataclass(frozen=True)
class OfferedTool:
    """One tool of a turn. Without a `binding` it is built in, and reaches one of `peers`."""

    definition: ToolDefinition
    binding: ToolBinding | None = None
    validate: Callable[[Mapping[str, Any]], object] | None = None
    peers: Sequence[str] = ()

    def problem_with(self, args: Mapping[str, Any]) -> str | None:
        try:
            (self.validate or self._check_schema)(args)
        except ValueError as error:
            return f"The arguments are not valid: {str(error)[:1000]}"
        if self.binding is None and not args["message"].strip():
            return "The message is blank. Say what the agent needs to know."
        if self.binding is None and args["name"] not in self.peers:
            choices = ", ".join(self.peers) or "none"
            return f"No agent named {args['name']!r:.80} is reachable. Reachable: {choices}."
        return None

    @cached_property
    def _validator(self) -> Any:
        schema = self.definition.parameters_json_schema
        # With an empty registry, a `$ref` to a URL is never fetched.
        return validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())

    def _check_schema(self, args: Mapping[str, Any]) -> None:
        try:
            error = exceptions.best_match(self._validator.iter_errors(args))
        except Exception:
            return  # The schema is at fault, not the model. The tool still checks for itself.
        if error:
            raise ValueError(
                ": ".join(filter(None, [".".join(map(str, error.path)), error.message]))
            )


def offer_tool(
    binding: ToolBinding, validate: Callable[[Mapping[str, Any]], object] | None = None
) -> OfferedTool:
    definition = ToolDefinition(
        name=binding.name,
        description=binding.description,
        parameters_json_schema=binding.parameters_schema,
    )
    return OfferedTool(definition, binding, validate)


def offer_peers(tool: str, peers: Mapping[str, Heartbeat]) -> OfferedTool:
    lines = [
        f"- {name}: {' '.join((heartbeat.description or 'no description').split())}"
        for name, heartbeat in peers.items()
    ]
    description = "\n".join([_PURPOSES[tool], "Agents:", *(lines or ["(none reachable)"])])
    definition = ToolDefinition(
        name=tool, description=description, parameters_json_schema=_PEER_ARGUMENTS
    )
    return OfferedTool(definition, peers=list(peers))
