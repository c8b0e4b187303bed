"""`Tools` and `Toolboxes`: their rules, and how each turn resolves them."""

import dataclasses
from contextlib import asynccontextmanager
from typing import Literal

import pytest

from calfkit import (
    BaseNodeDef,
    Handoff,
    Messaging,
    Toolbox,
    Toolboxes,
    ToolContext,
    Tools,
    Worker,
    agent_tool,
)
from calfkit.models import ToolBinding
from calfkit.testing import MemoryMesh, tool_call
from calfkit_worker.nodes.tool.host import ToolHost

every_handle = pytest.mark.parametrize("handle", [Tools, Messaging, Handoff, Toolboxes])


class Shelf(BaseNodeDef):
    """A toolbox with no server behind it. Each tool answers with its own name."""

    def __init__(self, name, *tools, schema=None):
        super().__init__(name)
        self._define(host := ShelfHost(self))
        self.bindings = [
            ToolBinding(
                name=f"{name}__{tool}",
                remote_name=tool,
                parameters_schema=schema or {"type": "object"},
                topic=host.topics.input,
            )
            for tool in tools
        ]


class ShelfHost(ToolHost):
    kind = "toolbox"

    @asynccontextmanager
    async def hosted(self, announce):
        announce(self.definition.bindings)
        yield

    async def body(self, ctx):
        return ctx.payload.name


def constant(name, value="Done."):
    return agent_tool(lambda: value, name=name)


def listed(handle, names):
    return {"entries" if handle is Toolboxes else "names": names}


@every_handle
def test_a_handle_takes_names_or_discover_but_not_both_or_neither(handle):
    assert handle("a", "b") == handle(**listed(handle, ["a", "b"])) != handle("a")
    assert handle(**listed(handle, "ab")) == handle("ab")
    assert handle(discover=True).discover and not handle("a").discover
    for args, options in ((), {}), ((), listed(handle, [])), (("a",), {"discover": True}):
        with pytest.raises(ValueError, match="exactly one"):
            handle(*args, **options)
    with pytest.raises(ValueError, match="not both"):
        handle("a", **listed(handle, ["b"]))
    with pytest.raises(ValueError, match="not a valid"):
        handle("a, b")


@every_handle
def test_a_handle_is_frozen_and_is_no_node(handle):
    assert len({handle("a"), handle("a")}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        handle("a").discover = True
    with pytest.raises(TypeError, match="node"):
        MemoryMesh(handle("a"))


def test_a_toolbox_entry_is_frozen_and_is_neither_a_selector_nor_a_node(scripted):
    entry = Toolbox("docs", include=["search"])
    assert Toolboxes(entry, "git").entries == (Toolbox("docs", ("search",)), Toolbox("git", None))
    with pytest.raises(dataclasses.FrozenInstanceError):
        entry.include = None
    with pytest.raises(TypeError, match=r"Toolboxes\(Toolbox\(name='docs'"):
        scripted("helper", [], tools=[entry])
    with pytest.raises(TypeError, match="Deploy the node itself"):
        MemoryMesh(entry)
    with pytest.raises(ValueError, match="'docs' is declared twice"):
        Toolboxes(entry, "docs")


@pytest.mark.parametrize(
    ("tools", "complaint"),
    [
        ([constant("a"), constant("a")], "'a' is declared twice"),
        ([constant("a"), Tools("a")], "'a' is declared twice"),
        ([Tools("a", "b"), Tools("b")], "'b' is declared twice"),
        ([Tools(discover=True), constant("a")], r"Tools\(discover=True\)"),
        ([Tools("a"), Tools(discover=True)], r"Tools\(discover=True\)"),
        ([Tools(discover=True), Tools(discover=True)], r"Tools\(discover=True\)"),
        ([Toolboxes("a"), Toolboxes(Toolbox("a", ()))], "'a' is declared twice"),
        ([Toolboxes("a"), Shelf("a")], "'a' is declared twice"),
        ([Toolboxes(discover=True), Toolboxes("a")], r"Toolboxes\(discover=True\)"),
        ([Shelf("a"), Toolboxes(discover=True)], r"Toolboxes\(discover=True\)"),
        ([Tools("a__b"), Toolboxes(Toolbox("a", ["b"]))], "'a__b' is declared twice"),
    ],
)
def test_clashing_declarations_are_refused_at_construction(scripted, tools, complaint):
    with pytest.raises(ValueError, match=complaint):
        scripted("helper", [], tools=tools)


@pytest.mark.parametrize(
    ("tools", "offered"),
    [
        ([Tools("b")], ["b"]),
        ([Tools(discover=True)], ["a", "b"]),
        ([Tools("docs")], []),
        ([Toolboxes("a")], []),
        ([Toolboxes("docs")], ["docs__search", "docs__read"]),
        ([Shelf("docs")], ["docs__search", "docs__read"]),
        ([Toolboxes(Toolbox("docs", include=("read", "gone")), "git")], ["docs__read", "git__log"]),
        ([Toolboxes(Toolbox("docs", include=("read", "read")))], ["docs__read"]),
        ([Toolboxes(Toolbox("docs", include=()))], []),
        ([Toolboxes(Toolbox("docs", include=["docs__read"]))], []),
        ([Tools(discover=True), Shelf("git")], ["a", "b", "git__log"]),
        ([Tools("a"), Toolboxes(discover=True)], ["a", "docs__search", "docs__read", "git__log"]),
    ],
)
async def test_the_model_is_offered_exactly_what_was_selected(scripted, run, tools, offered):
    agent = scripted("helper", ["Hi."], tools=tools)
    boxes = Shelf("docs", "search", "read"), Shelf("git", "log")
    await run(agent, constant("a"), constant("b"), *boxes)
    assert list(agent.asked[0].tools) == offered


async def test_a_toolbox_is_called_by_the_bare_name_and_only_as_selected(scripted, run, results):
    script = [[tool_call("docs__read"), tool_call("docs__erase")], "Done."]
    agent = scripted("helper", script, tools=[Toolboxes(Toolbox("docs", ["read"]))])
    await run(agent, Shelf("docs", "read", "erase"))
    assert results(agent) == ["read", "There is no such tool. You have: docs__read."]


async def test_a_discovered_tool_is_the_same_as_an_imported_one(scripted, run, results):
    @agent_tool(history=True)
    def count(ctx: ToolContext, extra: int) -> int:
        """Count the messages."""
        return len(ctx.messages) + extra

    script = [tool_call("count", extra=10), "Done."]
    agents = [scripted("helper", script, tools=[tool]) for tool in (count, Tools("count"))]
    for agent in agents:
        await run(agent, count)
        assert results(agent) == ["12"]
    assert agents[0].asked[0].tools == agents[1].asked[0].tools


@pytest.mark.parametrize("handle", [Tools("late"), Tools(discover=True)])
async def test_each_turn_sees_the_tools_that_are_online_then(scripted, results, handle):
    async def deploy(request):
        await worker.start()
        return tool_call("late")

    async def retire(request):
        await worker.stop()
        return ""

    agent = scripted("helper", [deploy, tool_call("late"), retire, "Done."], tools=[handle])
    async with MemoryMesh(agent) as client:
        worker = Worker(client, [constant("late", "Here.")])
        await client.agent("helper").execute("Go.")
    assert [list(request.tools) for request in agent.asked] == [[], ["late"], ["late"], []]
    assert results(agent)[-1] == "Here."


async def test_a_missing_tool_is_warned_of_once_for_each_absence(scripted, caplog):
    agent = scripted("helper", lambda request: "Hi.", tools=[Tools("late"), Toolboxes("docs")])
    async with MemoryMesh(agent) as client:
        gateway = client.agent("helper")
        for _ in range(2):
            assert (await gateway.execute("Go.")).output == "Hi."
        async with Worker(client, [constant("late")]):
            await gateway.execute("Go.")
        await gateway.execute("Go.")
    assert caplog.messages == [
        f"'helper' goes on without {name!r}, which is not online."
        for name in ("late", "docs", "late")
    ]


async def test_a_discovered_tool_cannot_take_a_built_in_name(scripted, run, caplog):
    agent = scripted("helper", ["Hi."], tools=[Tools(discover=True)], peers=[Handoff("other")])
    await run(agent, constant("handoff_to_agent"))
    assert "none reachable" in agent.asked[0].tools["handoff_to_agent"].description
    assert "has a name that is taken" in caplog.text


async def test_arguments_are_checked_against_the_advertised_schema(scripted, run, results):
    @agent_tool
    def pay(amounts: list[int], currency: Literal["EUR"]) -> int:
        return sum(amounts)

    reached = []
    pay.before_node(lambda ctx: reached.append(ctx.payload.args))
    good = {"amounts": [1, 2], "currency": "EUR"}
    tried = [good | {"amounts": [1, "x"]}, good | {"currency": "USD"}, {"amounts": []}, good]
    script = [[tool_call("pay", **args) for args in tried], "Done."]
    agent = scripted("helper", script, tools=[Tools("pay")])
    await run(agent, pay)
    item, currency, missing, paid = results(agent)
    assert "amounts.1: 'x' is not of type 'integer'" in item
    assert "currency: 'EUR' was expected" in currency
    assert "'currency' is a required property" in missing
    assert (paid, reached) == ("3", [good])


@pytest.mark.parametrize("broken", [{"$ref": "#/nowhere"}, {"type": "nonsense"}, {"pattern": "("}])
async def test_a_broken_schema_leaves_the_check_to_the_tool(scripted, run, results, broken):
    shelf = Shelf("docs", "read", schema={"type": "object", "properties": {"page": broken}})
    agent = scripted("helper", [tool_call("docs__read", page="1"), "Done."], tools=[shelf])
    await run(agent, shelf)
    assert results(agent) == ["read"]
