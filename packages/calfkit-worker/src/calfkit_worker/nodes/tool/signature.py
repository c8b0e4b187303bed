"""Reads a function as a tool: its description, and the schema of its arguments."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError
from pydantic_ai import RunContext, Tool

from calfkit_worker.nodes.tool.context import ToolContext
from calfkit_worker.user_code import call_user


def describe(func: Callable[..., Any], name: str) -> Tool[Any]:
    """Have pydantic-ai read a stand-in, since it takes only plain functions and `RunContext`."""
    written, bound = _as_written(func)
    if inspect.isgeneratorfunction(written) or inspect.isasyncgenfunction(written):
        raise TypeError(f"The tool {name!r} yields, but a tool answers once. Return a list.")
    parameters = _resolved(_unbound(func, bound), written, name)
    if parameters and parameters[0].name == "self":
        raise TypeError(f"{name!r} is a method. Give agent_tool() the method of an instance.")
    if any(map(_is_context, parameters[1:])):
        raise TypeError(f"The ToolContext of {name!r} must be its first parameter.")
    context = parameters[0] if parameters and _is_context(parameters[0]) else None
    if context:
        parameters[0] = inspect.Parameter(
            context.name, context.POSITIONAL_ONLY, annotation=RunContext[Any]
        )

    async def run(*args: Any, **kwargs: Any) -> Any:
        if context and context.kind is context.KEYWORD_ONLY:
            return await call_user(func, **{context.name: args[0]}, **kwargs)
        return await call_user(func, *args, **kwargs)

    run.__name__ = run.__qualname__ = name
    run.__doc__ = written.__doc__
    run.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    try:
        return Tool(run, takes_ctx=context is not None)
    except PydanticUserError as error:
        raise TypeError(
            f"A parameter of {name!r} has a type that a model cannot write as JSON. Change the "
            "type, or get the object from ctx.resources."
        ) from error


def name_of(func: Callable[..., Any]) -> str:
    written, _ = _as_written(func)
    return str(getattr(written, "__name__", written))


def context_type_of(func: Callable[..., Any]) -> Any:
    """Return the `RunContext[...]` or `ToolContext` that annotates the first parameter, if any."""
    written, bound = _as_written(func)
    first = _resolved(_unbound(func, bound)[:1], written, name_of(func))
    return _context_in(first[0].annotation) if first else None


def _unbound(func: Callable[..., Any], bound: set[str]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(func).parameters.values() if p.name not in bound]


def _as_written(func: Any) -> tuple[Any, set[str]]:
    """Find the `def` or class behind a callable, and the keywords that a `partial` has fixed."""
    func = inspect.unwrap(func)
    if isinstance(func, partial):
        written, bound = _as_written(func.func)
        return written, bound | func.keywords.keys()
    return func if inspect.isroutine(func) or inspect.isclass(func) else func.__call__, set()


def _resolved(
    parameters: list[inspect.Parameter], written: Any, name: str
) -> list[inspect.Parameter]:
    """Evaluate annotations that are strings. The return type is not needed, so it is left out."""
    module = getattr(sys.modules.get(written.__module__), "__dict__", {})
    # The context's type is often imported for type checkers alone.
    contexts = {"ToolContext": ToolContext, "RunContext": RunContext}
    names = contexts | getattr(written, "__globals__", module)
    annotations = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    try:
        hints = get_type_hints(SimpleNamespace(__annotations__=annotations), names, None, True)
    except NameError as error:
        raise TypeError(
            f"{name!r} has a parameter of the type {error.name!r}, which is not known "
            "at run time. Define or import it at the top level of the module."
        ) from None
    return [p.replace(annotation=hints.get(p.name, p.empty)) for p in parameters]


def _is_context(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name == "ctx"
    return _context_in(parameter.annotation) is not None


def _context_in(annotation: Any) -> Any:
    origin = get_origin(annotation) or annotation
    if origin in (Annotated, Union, UnionType):
        return next(filter(None, map(_context_in, get_args(annotation))), None)
    return annotation if isinstance(origin, type) and issubclass(origin, RunContext) else None
