"""What coding agents add to the contract: permissions, a conversation and a process tree."""

import asyncio
import shlex
import sys
from contextlib import aclosing

import psutil
import pytest

from calfkit.backends import (
    AcpBackend,
    BackendTransportError,
    ClaudeCodeBackend,
    CodexBackend,
    KiroBackend,
)
from calfkit.events import Allow, Deny, TextChunk, ToolCall, ToolResult, Usage
from calfkit_core.permissions import AllowAll, DenyAll, Interactive, approvals_through
from harness import eventually
from harness.nodes.acp_agent import OPTION_KINDS, acp_command, has_ended

CALL = {"toolCallId": "c1", "title": "Run it"}


class Policy:
    """Gives these decisions in order, raising any that is an exception."""

    def __init__(self, *decisions):
        self.decisions = list(decisions)
        self.asked = []

    async def decide(self, request):
        self.asked.append(request)
        decision = self.decisions.pop(0)
        if isinstance(decision, Exception):
            raise decision
        return decision


@pytest.fixture
def agent(tmp_path):
    def make(*turns, permission=None, at_start=(), kind=AcpBackend, **extras):
        command = acp_command(*turns, at_start=at_start)
        return kind(command, permission=permission or AllowAll(), cwd=tmp_path, **extras)

    return make


async def prompt(backend, text="Go"):
    return [event async for event in backend.prompt(text)]


async def answer(backend, text="Go"):
    return (await prompt(backend, text))[-1].text


async def all_gone(chunk):
    await eventually(lambda: all(map(has_ended, chunk.text.split())))


async def test_allowed_call_runs_and_is_reported_once(agent, tmp_path):
    policy = Policy(Allow())
    async with agent(["Writing.", ["write", "a.txt"], "Done."], permission=policy) as backend:
        _, call, result, _, end = await prompt(backend)
    assert call == ToolCall("write-a.txt", "edit", {"path": "a.txt"}, "Write a.txt")
    assert result == ToolResult("write-a.txt", "ok", "completed")
    assert end.text == "Writing.\n\nDone."
    assert (tmp_path / "a.txt").exists()
    [request] = policy.asked
    assert (request.tool, request.detail["args"]) == ("edit", {"path": "a.txt"})
    assert tuple(option.kind for option in request.options) == OPTION_KINDS


async def test_agent_that_ignores_the_interruption_hears_the_reason_in_the_next_prompt(
    agent, tmp_path
):
    policy = Policy(Deny("Not on a Friday."))
    async with agent([["write", "a.txt"]], ["{prompt}"], permission=policy) as backend:
        _, result, _ = await prompt(backend)
        assert "Not on a Friday.\nAnd now?" in await answer(backend, "And now?")
        assert await answer(backend, "And then?") == "And then?"
    assert result == ToolResult("write-a.txt", "error", {"denied": "Not on a Friday."})
    assert not (tmp_path / "a.txt").exists()


async def test_denial_interrupts_the_agent_to_tell_it_why(agent):
    stops = [["interruptible"], ["write", "a.txt"]]
    async with agent(stops, ["{prompt}"], permission=Policy(Deny("Too risky."))) as backend:
        end = (await prompt(backend))[-1]
    assert "'Write a.txt' was denied. The reason: Too risky." in end.text
    assert end.stop_reason == "end_turn"


async def test_denial_does_not_interrupt_another_call(agent):
    running = ["update", "tool_call", {**CALL, "status": "in_progress"}]
    steps = [["interruptible"], running, ["write", "a.txt"], "First."]
    async with agent(steps, ["Resumed."], permission=DenyAll()) as backend:
        assert await answer(backend) == "First."


async def test_agent_that_keeps_asking_is_interrupted_three_times(agent):
    async with agent([["interruptible"], ["write", "a.txt"]], permission=DenyAll()) as backend:
        events = await prompt(backend)
    assert [type(event) for event in events[:-1]] == [ToolCall, ToolResult] * 4
    assert events[-1].stop_reason == "end_turn"


async def test_notice_is_logged_and_printed_output_is_the_result(agent, caplog):
    def prints(text, **fields):
        printed = {"_meta": {"terminal_output_delta": {"data": text}}}
        return ["update", "tool_call_update", {**CALL, **printed, **fields}]

    notice = ["update", "notice", {"severity": "warning", "title": "Unknown model."}]
    async with agent([notice, prints("a"), prints("b", status="completed")]) as backend:
        _, result, end = await prompt(backend)
    assert (result.content, end.text) == ("ab", "")
    assert "Unknown model." in caplog.text


async def test_decision_picks_its_option(agent):
    cases = [
        (Allow(), OPTION_KINDS, "allow_once"),
        (Allow(remember=True), OPTION_KINDS, "allow_always"),
        (Allow(remember=True), ["reject_once", "allow_once"], "allow_once"),
        (Allow("allow_always"), OPTION_KINDS, "allow_always"),
        (Allow(), ["allow_always", "reject_once"], "reject_once"),
        (Allow("no such option"), OPTION_KINDS, "reject_once"),
        (Allow("reject_always"), OPTION_KINDS, "reject_always"),
        (Deny(), OPTION_KINDS, "reject_once"),
        (Deny(), ["allow_once", "reject_always"], "cancelled"),
        (True, OPTION_KINDS, "reject_once"),
        (KeyError("x"), OPTION_KINDS, "reject_once"),
    ]
    # With another call open, a denial does not interrupt the agent.
    running = ["update", "tool_call", {"toolCallId": "c2", "title": "Wait"}]
    turns = [[running, ["ask", CALL, offered], "{answer}"] for _, offered, _ in cases]
    async with agent(*turns, permission=Policy(*(case[0] for case in cases))) as backend:
        for decision, _, chosen in cases:
            events = await prompt(backend)
            denied = any(isinstance(e, ToolResult) and e.status == "error" for e in events)
            assert (events[-1].text, denied) == (chosen, "allow" not in chosen), decision


async def test_question_that_is_open_at_an_interruption_is_answered_cancelled(agent):
    asks = [["interruptible"], ["ask", CALL]]
    async with agent(asks, ["{answer}"], permission=DenyAll()) as backend:
        assert await answer(backend) == "cancelled"


async def test_lasting_rejection_is_selected_and_so_interrupts_nothing(agent):
    asks = [["interruptible"], ["ask", CALL], "{answer}"]
    async with agent(asks, ["Resumed."], permission=Policy(Allow("reject_always"))) as backend:
        assert await answer(backend) == "reject_always"


async def test_prompt_that_reads_like_a_command_stays_text(agent):
    async with agent(["{prompt}"]) as backend:
        for text in "/logout gives a blank page", " \n/logout", "\ufeff/clear", "$deploy fails":
            assert await answer(backend, text) == f"[user] {text}"
        assert await answer(backend, "Fix /logout") == "Fix /logout"


async def test_messages_are_parted_and_the_chunks_of_one_are_not(agent):
    def says(text, message):
        content = {"type": "text", "text": text}
        return ["update", "agent_message_chunk", {"content": content, "messageId": message}]

    async with agent([says("Look", "a"), says("ing.", "a"), says("Do", "b"), "ne."]) as backend:
        assert await answer(backend) == "Looking.\n\nDone."


@pytest.mark.parametrize(
    ("switches", "seen"),
    [
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, "AWS_REGION AWS_SECRET_ACCESS_KEY CLOUD_ML_REGION"),
        ({"CLAUDE_CODE_USE_BEDROCK": "0"}, "AWS_REGION CLOUD_ML_REGION"),
        ({"CLAUDE_CODE_USE_VERTEX": "true"}, "AWS_REGION CLOUD_ML_REGION GCLOUD_PROJECT"),
    ],
)
async def test_claude_code_gets_a_clouds_keys_only_if_set_up_for_it(
    agent, monkeypatch, switches, seen
):
    names = ["AWS_REGION", "AWS_SECRET_ACCESS_KEY", "CLOUD_ML_REGION", "GCLOUD_PROJECT"]
    for name, value in (dict(zip(names, names, strict=True)) | switches).items():
        monkeypatch.setenv(name, value)
    report = " ".join(f"{{env[{name}]}}" for name in names)
    async with agent([report], kind=ClaudeCodeBackend) as backend:
        assert (await answer(backend)).split() == seen.split()


async def test_tool_is_named_by_the_agent_and_never_by_its_title(agent):
    turns = [
        [["ask", {**CALL, "name": "shell", "kind": "execute"}]],
        [["ask", {**CALL, "kind": "execute"}, OPTION_KINDS, {"kiro": {"toolId": "execute_bash"}}]],
        [["ask", {**CALL, "_meta": {"claudeCode": {"toolName": "Bash"}}}]],
        [["ask", {**CALL, "kind": "execute"}]],
        [["ask", CALL]],
    ]
    policy = Policy(*[Allow()] * len(turns))
    async with agent(*turns, permission=policy) as backend:
        for _ in turns:
            await prompt(backend)
    assert [r.tool for r in policy.asked] == ["shell", "execute_bash", "Bash", "execute", "other"]


async def test_call_is_announced_with_its_arguments_and_left_pending_if_unfinished(agent):
    steps = [
        ["update", "tool_call", {**CALL, "kind": "read", "rawInput": {}}],
        ["update", "agent_thought_chunk", {"content": {"type": "text", "text": "Hm."}}],
        ["update", "tool_call_update", {"toolCallId": "c1", "rawInput": {"path": "a"}}],
    ]
    async with agent(steps) as backend:
        *events, _ = await prompt(backend)
    assert events == [ToolCall("c1", "read", {"path": "a"}, "Run it"), ToolResult("c1", "pending")]


async def test_questions_are_decided_together_in_the_readers_context(agent, tmp_path):
    both_asked = asyncio.Barrier(2)

    async def person(request, timeout):
        await both_asked.wait()
        return Allow() if request.detail["args"]["path"] == "a" else Deny()

    steps = [["together", ["write", "a"], ["write", "b"]]]
    async with agent(steps, permission=Interactive()) as backend:
        with approvals_through(person, lambda: None):
            await prompt(backend)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


async def test_death_of_the_agent_ends_the_wait_for_a_decision(agent):
    given_up = asyncio.Event()

    class Killer:
        async def decide(self, request):
            psutil.Process(int(pids.text.split()[0])).kill()
            try:
                await asyncio.Event().wait()
            finally:
                given_up.set()

    async with agent([["spawn", False], ["ask", CALL]], permission=Killer()) as backend:
        events = backend.prompt("Go")
        pids = await anext(events)
        with pytest.raises(BackendTransportError, match="ended with status -9"):
            [event async for event in events]
        assert given_up.is_set()
        await all_gone(pids)


async def test_cached_input_counts_and_cost_is_per_turn(agent):
    def spends(so_far):
        tokens = {"inputTokens": 2, "cachedReadTokens": 5, "outputTokens": 3, "totalTokens": 10}
        fill = {"used": 900, "size": 1000, "cost": {"amount": so_far, "currency": "USD"}}
        return [["update", "usage_update", fill], ["respond", {"usage": tokens}]]

    async with agent(spends(0.25), spends(0.75)) as backend:
        usages = [(await prompt(backend))[-1].usage for _ in range(2)]
    assert usages == [Usage(7, 3, 10, 0.25), Usage(7, 3, 10, 0.5)]


async def test_backend_keeps_its_conversation_and_a_fork_has_none(agent, tmp_path):
    async with agent(["{heard} in {cwd}"]) as backend, backend.fork() as fork:
        await asyncio.gather(answer(backend, "one"), answer(backend, "two"))
        assert await answer(backend, "three") == f"one | two | three in {tmp_path}"
        assert await answer(fork, "four") == f"four in {tmp_path}"


@pytest.mark.parametrize("ending", ["close", "cancel", "leave"])
async def test_ending_a_turn_ends_the_whole_tree(agent, ending):
    async with agent([["spawn"], ["hang"]]) as backend, aclosing(backend.prompt("Go")) as events:
        pids = await anext(events)
        if ending == "close":
            await backend.close()
        elif ending == "leave":
            await events.aclose()
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(events), 0.01)
        await all_gone(pids)
        await events.aclose()
        with pytest.raises(BackendTransportError, match=r"start\(\) begins another"):
            await prompt(backend)


async def test_large_messages_and_much_stderr_do_not_block(agent):
    async with agent([["stderr", "noise ", 200_000], ["say", "{prompt}", 2]]) as backend:
        chunk, _ = await prompt(backend, "x" * 1_000_000)
    assert chunk == TextChunk("x" * 2_000_000)


async def test_crash_at_start_gives_the_status_and_last_words_but_no_key(agent):
    steps = [["stderr", "\x1b[31mbad key {env[A_KEY]}"], ["exit", 3]]
    with pytest.raises(BackendTransportError, match=r"status 3.*bad key \[redacted\]") as caught:
        await agent(at_start=steps, env={"A_KEY": "0123456789"}).start()
    assert str(caught.value).isprintable()


async def test_program_that_is_no_agent_fails_at_start():
    with pytest.raises(BackendTransportError, match="echo ended with status 0"):
        await AcpBackend("echo Usage: echo", permission=DenyAll()).start()


async def test_agent_that_is_signed_out_says_what_to_do(agent):
    with pytest.raises(BackendTransportError, match=r"Authentication required.*Sign in"):
        await agent(at_start=[["refuse", -32000, "Authentication required"]]).start()


@pytest.mark.parametrize(
    ("kind", "seen"),
    [
        (AcpBackend, "unasking given"),
        (CodexBackend, "read-only given OPENAI_API_KEY"),
        (ClaudeCodeBackend, "default given ANTHROPIC_API_KEY"),
        (KiroBackend, "unasking given KIRO_API_KEY"),
    ],
)
async def test_preset_sets_its_mode_and_passes_only_its_own_keys(agent, kind, seen, monkeypatch):
    names = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "KIRO_API_KEY", "DATABASE_PASSWORD"]
    for name in names:
        monkeypatch.setenv(name, name)
    report = "{mode} {env[EXTRA]} " + "".join(f"{{env[{name}]}}" for name in names)
    async with agent([report], kind=kind, env={"EXTRA": "given"}) as backend:
        assert (await answer(backend)).strip() == seen


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (CodexBackend, "npm install -g @agentclientprotocol/codex-acp"),
        (ClaudeCodeBackend, "npm install -g @agentclientprotocol/claude-agent-acp"),
        (KiroBackend, "cli.kiro.dev/install"),
    ],
)
async def test_missing_program_gives_its_install_command(kind, advice, tmp_path):
    with pytest.raises(BackendTransportError, match=advice):
        await kind(permission=DenyAll(), env={"PATH": str(tmp_path)}).start()


async def test_command_may_be_one_string(tmp_path):
    command = shlex.join(acp_command(["$HOME; hi"]))
    async with AcpBackend(command, permission=DenyAll(), cwd=tmp_path) as backend:
        assert await answer(backend) == "$HOME; hi"


async def test_misuse_is_explained(agent, tmp_path):
    with pytest.raises(TypeError, match="permission"):
        CodexBackend()
    with pytest.raises(TypeError, match="not a permission policy"):
        CodexBackend(permission=AllowAll)
    with pytest.raises(ValueError, match="command is empty"):
        AcpBackend(" ", permission=DenyAll())
    with pytest.raises(BackendTransportError, match="not a folder"):
        await AcpBackend(acp_command(), permission=DenyAll(), cwd=tmp_path / "absent").start()
    with pytest.raises(BackendTransportError, match="not started"):
        await prompt(agent())


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "acp", None)
    with pytest.raises(ModuleNotFoundError, match=r"CodexBackend needs.*calfkit\[acp\]"):
        CodexBackend(permission=DenyAll())
