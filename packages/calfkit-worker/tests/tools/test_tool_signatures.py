"""Functions as people write them. Every annotation here is a string until it is resolved."""

from __future__ import annotations

import functools
import socket
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import RunContext

import calfkit
from calfkit import agent_tool
from calfkit.testing import tool_call

if TYPE_CHECKING:
    from decimal import Decimal

    from calfkit import ToolContext


class Order(BaseModel):
    due: date


class Shop:
    """A class, which is no description of its methods."""

    def __call__(self, order: Order, n: int):
        """Look up."""
        return order.due.year + n

    async def method(self, n: int):
        """Look up."""
        return n


@dataclass
class Built:
    n: int


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def scale(factor: int, order: Order, n: int, *, key: str = ""):
    """Look up."""
    return factor * n + len(key)


@logged
async def wrapped(order: Order, n: int):
    return order.due.year + n


def one_model(order: Order):
    return order.due.year


def every_kind(a: int, /, b: int, *rest: int, c: int = 4, **more: int):
    return [a, b, rest, c, more]


def our_own_names(name: str, args: list[int], function: str, schema: str, _hidden: int = 0):
    return [name, args, function, schema]


def constrained(n: Annotated[int, Field(gt=0, alias="from")], m: int = Field(default=5)):
    return n + m


def only_for_type_checkers(ctx: ToolContext, n: int) -> Decimal:
    return ctx.agent_name


def optional_context(ctx: calfkit.ToolContext | None = None):
    return ctx.agent_name


def annotated_context(context: Annotated[calfkit.ToolContext, "hidden"]):
    return context.agent_name


def keyword_context(*, ctx: calfkit.ToolContext, n: int):
    return ctx.agent_name


def library_context(ctx: RunContext[dict]):
    return ctx.tool_name


ORDER = {"order": {"due": "2030-01-02"}, "n": 1}
CASES = {
    "callable object": (Shop(), ORDER, "2031"),
    "bound method": (Shop().method, {"n": 1}, "1"),
    "partial": (functools.partial(scale, 3, key="secret"), ORDER, "9"),
    "decorated": (wrapped, ORDER, "2031"),
    "another tool": (agent_tool(wrapped), ORDER, "2031"),
    "class": (Built, {"n": 1}, '{"n":1}'),
    "one model": (one_model, {"due": "2030-01-02"}, "2030"),
    "every kind": (every_kind, {"a": 1, "b": 2, "rest": [3], "c": 4}, "[1,2,[3],4,{}]"),
    "our own names": (
        our_own_names,
        {"name": "n", "args": [1], "function": "f", "schema": "s", "_hidden": 1},
        '["n",[1],"f","s"]',
    ),
    "constrained": (constrained, {"from": 1, "m": 2}, "3"),
    "untyped": (lambda ctx, n: [ctx.agent_name, n], {"n": 1}, '["helper",1]'),
    "type checking only": (only_for_type_checkers, {"n": 1}, "helper"),
    "optional context": (optional_context, {}, "helper"),
    "annotated context": (annotated_context, {}, "helper"),
    "keyword context": (keyword_context, {"n": 1}, "helper"),
    "library context": (library_context, {}, "tool"),
}


@pytest.mark.parametrize("case", CASES)
async def test_the_model_is_shown_the_arguments_that_run_it(scripted, run, results, case):
    function, args, expected = CASES[case]
    tool = agent_tool(function, name="tool")
    agent = scripted("helper", [tool_call("tool", **args), "Done."], tools=[tool])
    await run(agent, tool)
    assert results(agent) == [expected]
    assert agent.asked[0].tools["tool"].schema["properties"].keys() == args.keys()


@pytest.mark.parametrize("case", ["callable object", "bound method", "partial"])
def test_the_description_is_that_of_the_function_which_runs(case):
    assert agent_tool(CASES[case][0], name="tool").description == "Look up."


def late_context(n: int, ctx: ToolContext): ...


def unresolved(amount: Decimal): ...


def no_schema(connection: socket.socket): ...


def generator():
    yield 1


async def async_generator():
    yield 1


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (late_context, "first parameter"),
        (unresolved, "'Decimal'.*top level"),
        (no_schema, "ctx.resources"),
        (generator, "Return a list"),
        (async_generator, "Return a list"),
        (Shop.method, "instance"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_with_advice(function, advice):
    with pytest.raises(TypeError, match=advice):
        agent_tool(function)
