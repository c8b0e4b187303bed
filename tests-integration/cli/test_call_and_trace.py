import re
import signal

import pytest

from harness import eventually
from harness.ck import CK

pytestmark = pytest.mark.xdist_group("cli")

SPELLED_OUT = r"\x1b]0;owned\x07\x1b[2J\x9b31m[bold red]x[/] [/nope] :smile: \u202eback\rspace"


def run_id_in(text):
    return re.search(r"ck trace ([\w-]+)", text)[1]


def test_answer_alone_goes_to_stdout(desk):
    done = desk.run("call", "triage", "lookup A-1")
    assert (done.stdout, done.stderr) == ("Result: found A-1\n", "")


def test_prompt_comes_from_stdin_and_a_long_answer_is_not_wrapped(desk):
    text = "é\t" + "word " * 500 + "\nend"
    assert desk.run("call", "triage", "-", stdin=f"\ufeffsay {text}\n").stdout == f"Echo: {text}\n"


def test_escape_codes_and_markup_in_an_answer_are_shown_as_text(desk):
    assert desk.run("call", "triage", "say hostile").stdout == f"Echo: {SPELLED_OUT}\n"


def test_reader_that_stops_early_causes_no_error(desk):
    pipeline = f"'{CK}' call triage - | head -n 1"
    done = desk.run("-c", pipeline, program=["sh"], stdin="say " + "line\n" * 50_000)
    assert (done.stdout, done.stderr) == ("Echo: line\n", "")


def test_failed_run_names_the_command_that_shows_its_cause(desk):
    failed = desk.run("call", "triage", "break hostile", "-H", desk.address, status=1)
    assert failed.stdout == ""
    assert f"in broken: ValueError: {SPELLED_OUT}" in failed.stderr
    command = failed.stderr.splitlines()[-1].partition("ck ")[2].split()
    assert command[-2:] == ["--host", desk.address]

    _, _, agent, _, call, fault, cause = desk.run(*command).stdout.splitlines()
    assert agent.endswith("└─ triage")
    assert re.search(r"   └─ broken\(text=.*\) failed in \d+\.\d\d s: ValueError", call)
    assert fault == f"Fault: calf.exception in broken: ValueError: {SPELLED_OUT}"
    assert cause == "  caused by calf.exception: KeyError: 'sku'"
    assert not re.search("[\x1b\x07\x9b\u202e]", call + desk.worker.output)


def test_misspelt_agent_is_refused_with_the_nearest_name(desk):
    assert "Did you mean 'billing'?" in desk.refuses("call", "biling", "Hello")


async def test_timeout_leaves_the_run_to_be_traced_and_cancelled(desk):
    line = desk.refuses("call", "triage", "stall", "--timeout", "0.2")
    run = run_id_in(line)
    assert f"ck cancel {run}" in line
    await eventually(lambda: "stall() no result" in desk.run("trace", run, status=None).stdout)
    assert "not finished" in desk.run("trace", run).stdout
    desk.run("cancel", run)
    fault = await eventually(lambda: desk.json("trace", run)["fault"])
    assert fault["error_type"] == "calf.run.cancelled"


async def test_ctrl_c_cancels_a_call_that_waits_for_approval(desk, processes):
    call = desk.spawn(processes, "call", "triage", "refund")
    await call.wait_for("waits for approval of refund(amount=40)")
    call.signal(signal.SIGINT)
    assert await call.wait() == 130
    assert "Cancelled run" in call.output and "Traceback" not in call.output
    assert desk.json("approvals") == []


async def test_call_goes_on_once_its_approval_is_given(desk, processes):
    call = desk.spawn(processes, "call", "triage", "refund")
    await call.wait_for("ck approvals allow")
    desk.run("approvals", "allow", re.search(r"approvals allow (\w+)", call.output)[1])
    assert await call.wait() == 0
    assert call.output.endswith("Result: paid 40\n")


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["triage", " "], "prompt is empty"),
        (["tri age", "Hello"], "not a valid node name"),
        (["triage", "Hello", "--timeout", "-1"], "positive number"),
        (["triage", "Hello", "-H", "not an address!"], "host:port"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(shell, args, advice):
    assert advice in shell.refuses("call", *args, status=2)


def test_oversized_prompt_is_refused(shell):
    assert "Send less" in shell.refuses("call", "a", "-", stdin="x" * (2**26 + 1), status=2)


def test_file_is_sent_as_the_type_that_it_is(desk, tmp_path):
    (notes := tmp_path / "run.sh").write_text("echo é")
    (archive := tmp_path / "old files.zip").write_bytes(b"PK\3\4\xff")
    assert "echo é" in desk.run("call", "triage", "say this", "--file", str(notes)).stdout
    refused = desk.run("call", "triage", "say this", "--file", str(archive), status=1)
    assert "cannot take a file of this prompt (application/zip)" in refused.stderr


def test_file_that_cannot_be_read_is_refused(shell):
    assert "Cannot read 'no.png'" in shell.refuses("call", "a", "Hi", "--file", "no.png", status=2)


def test_unreachable_broker_is_one_line_in_the_shells_terms(shell):
    line = shell.refuses("call", "triage", "Hello")
    assert shell.address in line and "ck dev mesh start" in line and "--host" in line
    assert "Client.connect" not in line and "security=" not in line
