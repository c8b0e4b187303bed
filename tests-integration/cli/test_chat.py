import re

import pytest

from calfkit import Allow, Client
from harness import unique
from harness.ck import CK, Terminal

pytestmark = pytest.mark.xdist_group("cli")

CTRL_C, CTRL_D = "\x03", "\x04"
SH = "sh", "-c"


@pytest.fixture
def chat(desk):
    with Terminal(desk, "chat", "triage") as terminal:
        yield terminal


async def test_person_picks_an_agent_and_the_conversation_follows_a_handoff(desk):
    with Terminal(desk, "chat") as chat:
        await chat.expect("1  billing", "2  orator", "3  triage   Greets [everyone]", "Which")
        chat.type("9\r")
        await chat.expect("a number from 1 to 3", "Which")
        chat.type(" Triage \r")
        await chat.say("lookup A-1")
        await chat.expect(
            '→ lookup(text="A-1")', "← lookup: found A-1", "triage> Result: found A-1"
        )
        await chat.say("recall")
        await chat.expect("triage> lookup A-1 | recall\n")
        await chat.say("transfer")
        await chat.expect("triage hands off to billing: a billing matter", "billing> Billing has")
        await chat.say("thanks")
        await chat.expect("billing> Billing has read", "you>")
        chat.type(CTRL_D)
        assert await chat.wait() == 0
        run = re.search(r"ck trace ([\w-]+)", chat.text)[1]
        again = re.search(r"ck chat triage (--conversation=[\w-]+)", chat.text)[1]
    assert desk.json("trace", run)["output"].startswith("Billing has read")
    assert desk.run("chat", "triage", again, stdin="hello\n").stdout.startswith("billing> ")


def test_a_named_conversation_goes_on_until_it_is_erased(desk):
    chat = "chat", "triage", "--conversation", unique("kunde 7 ø")
    desk.run(*chat, stdin="one\n")
    done = desk.run(*chat, stdin="recall\n/erase\nrecall\n")
    assert done.stdout == "triage> one | recall\ntriage> recall\n"
    assert "conversation id" in desk.refuses("chat", "triage", "--conversation", "", status=2)


async def test_text_shows_before_the_model_has_finished(desk):
    with Terminal(desk, "chat", "orator") as chat:
        await chat.say("Speak")
        await chat.expect("orator> The first half")
        desk.write("go", "")
        await chat.expect(", and the rest.\n", "you>")
        chat.type("/exit\r")
        assert await chat.wait() == 0
        assert chat.text.count("The first half") == 1


async def test_approvals_are_asked_for_in_line(desk, chat):
    for keys, outcome in ("maybe\r Y\r", "refund: paid 40"), ("\r", "refund: denied"):
        await chat.say("refund")
        await chat.expect("triage asks to run refund(amount=40)", "Allow? [y/N]")
        chat.type(keys)
        await chat.expect(f"← {outcome}", "triage> Result")

    await chat.say("refund")
    await chat.expect("Allow? [y/N]")
    async with Client.connect(desk.address) as client:
        [pending] = await client.approvals.list()
        await client.approvals.resolve(pending.id, Allow())
    await chat.expect("settled elsewhere", "triage> Result: paid 40")


async def test_yes_typed_before_the_question_is_no_consent(chat):
    await chat.say("refund\ry")
    await chat.expect("Allow? [y/N]")
    chat.type("n\r")
    await chat.expect("← refund: denied")


async def test_ctrl_c_cancels_the_run_and_the_chat_goes_on(desk, chat):
    await chat.say("first")
    for message, sign in ("refund", "Allow? [y/N]"), ("stall", "→ stall()"):
        await chat.say(message)
        await chat.expect(sign)
        client = Client.connect(desk.address, inbox_topic="calf.ck.inbox")
        async with client, client.events(terminal_only=True) as ends:
            chat.type(CTRL_C)
            assert (await anext(ends)).report.error_type == "calf.run.cancelled"
        await chat.expect("Cancelled.")
    await chat.expect("you>")
    chat.type("half a thought" + CTRL_C)
    await chat.expect("Ctrl-D to leave")
    await chat.say("recall")
    await chat.expect("triage> first | refund | stall | recall\n")


async def test_escape_codes_and_markup_never_reach_the_terminal(chat):
    markup = "[bold red]x[/] [/nope] :smile:"
    await chat.say("lookup hostile")
    await chat.expect(
        "→ lookup(", markup, "← lookup: found \\x1b]0;owned", markup, "triage>", markup
    )
    await chat.say("break hostile")
    await chat.expect("The run failed", "ValueError: \\x1b]0;owned", markup, "ck trace", "you>")
    for obeyed in ("\x1b]0;owned", "\x1b[2J", "\x9b", "\u202e", "back\rspace"):
        assert obeyed not in chat.raw


def test_piped_lines_are_messages_until_one_fails(desk):
    lines = "\ufeffone\r\n\r\nrecall\r\nbreak it\r\nnever sent\r\n"
    done = desk.run("chat", "triage", stdin=lines, status=1)
    assert done.stdout.startswith("triage> Echo: one\ntriage> one | recall\n  → broken(")
    assert "never" not in done.stdout and "ck trace" in done.stderr


@pytest.mark.parametrize("command", ["chat triage", "call triage -"])
@pytest.mark.parametrize(
    ("stdin", "advice"), [("< latin", "Convert it to UTF-8"), ("0> written", "Cannot read stdin")]
)
def test_stdin_that_cannot_be_read_is_refused(desk, command, stdin, advice):
    (desk.folder / "latin").write_bytes("Café\n".encode("latin-1"))
    assert advice in desk.refuses(f"exec '{CK}' {command} {stdin}", program=SH, status=2)


def test_closed_stdin_is_an_empty_one(desk):
    assert "is empty" in desk.refuses(f"exec '{CK}' call triage - <&-", program=SH, status=2)


async def test_keys_in_another_encoding_do_not_end_the_chat(chat):
    await chat.say("Caf\udce9 noir")
    await chat.expect("ck: A prompt has half a character")
    await chat.say("Tea")
    await chat.expect("triage> Echo: Tea")


async def test_piped_line_never_passes_for_consent(desk, processes):
    desk.write("lines", "refund\ny\n")
    chat = processes.spawn("sh", "-c", f"'{CK}' chat triage < lines", env=desk.env, cwd=desk.folder)
    await chat.wait_for("ck approvals allow")
    [pending] = desk.json("approvals")
    desk.run("approvals", "deny", pending["id"], "--reason", "Too much.")
    assert await chat.wait() == 0
    assert "Too much." in chat.output and chat.output.endswith("triage> Echo: y\n")


def test_farewell_alone_on_its_line_ends_a_piped_chat(desk):
    done = desk.run("chat", "triage", stdin="/exit now\r\n /QUIT \r\nnever sent\r\n")
    assert done.stdout == "triage> Echo: now\n"


async def test_farewell_at_an_approval_cancels_the_run_and_leaves(desk, chat):
    await chat.say("refund")
    await chat.expect("Allow? [y/N]")
    client = Client.connect(desk.address, inbox_topic="calf.ck.inbox")
    async with client, client.events(terminal_only=True) as ends:
        chat.type("/exit\r")
        assert (await anext(ends)).report.error_type == "calf.run.cancelled"
    assert await chat.wait() == 0


def test_pipe_must_name_one_of_several_agents(desk):
    assert "billing, orator, triage" in desk.refuses("chat", status=2)
