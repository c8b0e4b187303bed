"""Takes over pydantic-ai's tools and toolsets, and refuses what would mean something else here."""

from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import getattr_static
from typing import Any

from pydantic_ai import Tool, toolsets
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from calfkit_worker.nodes.tool.schema_check import flaw_in
from calfkit_worker.user_code import call_user

# Any other setting is refused unless it has its default, so one that is new is refused too.
_TOOL_SETTINGS = (
    *("function", "function_schema", "takes_ctx", "name", "description", "strict"),
    *("docstring_format", "require_parameter_descriptions", "args_validator", "max_retries"),
    *("timeout", "requires_approval", "annotations", "metadata"),
)
_TOOLSET_SETTINGS = (
    *("tools", "id", "timeout", "max_retries"),
    # These have been copied to each tool, which is checked by itself.
    *("docstring_format", "require_parameter_descriptions", "schema_generator", "strict"),
    *("sequential", "requires_approval", "metadata", "durable", "ui_visibility"),
    *("defer_loading", "include_return_schema"),
)
_AS_THE_DEFAULT = (("durable", True), ("ui_visibility", "public"), ("include_return_schema", False))
_ADVICE = {
    "prepare": "Leave it out, and decide each call with the agent's permission=.",
    "sequential": (
        "Leave it out: a run's calls to one tool already run in order. To keep different tools "
        "apart, set parallel_tool_calls=False in the agent's model_settings."
    ),
    "instructions": "Move them to the agent's system_prompt, or to @agent.instructions.",
}


def adopt(tool: Tool[Any]) -> Tool[Any]:
    """Return a copy whose function runs as all users' code does here."""
    _check(tool, Tool(lambda: None), _TOOL_SETTINGS, f"The tool {tool.name!r}")
    own, schema = copy(tool), tool.function_schema
    if problem := flaw_in(schema.json_schema):
        raise TypeError(f"Providers would refuse the schema of {tool.name!r}: {problem}. Fix it.")
    own.function_schema = replace(
        schema, function=partial(call_user, schema.function), is_async=True
    )
    return own


def tools_in(toolset: AbstractToolset[Any]) -> Iterator[tuple[str, Tool[Any]]]:
    """List a toolset's tools, under the names that a model sees."""
    if isinstance(toolset, FunctionToolset):
        _check(toolset, FunctionToolset(), _TOOLSET_SETTINGS, "The toolset")
        for name, tool in toolset.tools.items():
            own = copy(tool)
            own.timeout = toolset.timeout if tool.timeout is None else tool.timeout
            own.max_retries = toolset.max_retries if tool.max_retries is None else tool.max_retries
            yield name, own
    else:
        yield from _wrapped_tools(toolset)


def _wrapped_tools(toolset: Any) -> Iterator[tuple[str, Tool[Any]]]:
    match type(toolset):  # Exactly, since a subclass may do anything.
        case toolsets.CombinedToolset:
            for member in toolset.toolsets:
                yield from tools_in(member)
        case toolsets.SetMetadataToolset:
            yield from tools_in(toolset.wrapped)
        case toolsets.PrefixedToolset:
            yield from ((f"{toolset.prefix}_{n}", tool) for n, tool in tools_in(toolset.wrapped))
        case toolsets.RenamedToolset:
            new = {old: new for new, old in toolset.name_map.items()}
            yield from ((new.get(name, name), tool) for name, tool in tools_in(toolset.wrapped))
        case toolsets.ApprovalRequiredToolset if _approves_all(toolset):
            for name, tool in tools_in(toolset.wrapped):
                tool.requires_approval = True
                yield name, tool
        case _:
            raise TypeError(
                f"agent_tools() cannot serve this {type(toolset).__name__}. It takes a "
                "FunctionToolset, which may be combined, prefixed, renamed or made "
                "approval_required() for every call. To decide during a run, give the agent a "
                "permission= policy. For an MCP server, use MCPToolboxNode."
            )


def _approves_all(toolset: toolsets.ApprovalRequiredToolset[Any]) -> bool:
    default = toolset.wrapped.approval_required(), type(toolset)(toolset.wrapped)
    return any(toolset.approval_required_func is d.approval_required_func for d in default)


def _check(given: object, plain: object, honoured: Collection[str], what: str) -> None:
    for attribute, default in vars(plain).items():
        name, value = attribute.lstrip("_"), vars(given).get(attribute, default)
        if name not in honoured and value != default and (name, value) not in _AS_THE_DEFAULT:
            advice = _ADVICE.get(name, "Leave it out.")
            raise TypeError(f"{what} has {name}=, which Calfkit cannot honour. {advice}")
    for name in (*(n for n in dir(type(plain)) if n[0] != "_"), "__aenter__", "__aexit__"):
        if getattr_static(type(given), name, None) is not getattr_static(type(plain), name, None):
            raise TypeError(f"{what} overrides {name}, which Calfkit would never call. Remove it.")
