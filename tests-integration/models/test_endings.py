"""How a turn ended decides the run, on every API, in an agent or a backend, streamed or not."""

from typing import get_args

import pytest
from anthropic.types import StopReason
from anthropic.types.beta import BetaStopReason
from openai.types.chat.chat_completion import Choice
from openai.types.responses import ResponseStatus
from openai.types.responses.response import IncompleteDetails
from pydantic_ai.models.fallback import FallbackModel

from calfkit import Budget, FaultTypes
from harness.provider import APIS, TOO_LONG, Failure, Raw, Reply, call

REFUSED, CUT_OFF = FaultTypes.MODEL_REFUSED, FaultTypes.MODEL_OUTPUT_CUT_OFF
OVERFLOWED, FAILED = FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED, FaultTypes.EXCEPTION
ANSWER, GOES_ON = "Half", "Half and half."
OUTCOMES = {
    "chat": {
        **dict.fromkeys(["stop", "tool_calls", "function_call", "eos"], ANSWER),
        "length": CUT_OFF,
        "content_filter": REFUSED,
        "model_length": OVERFLOWED,
        "error": FAILED,
    },
    "responses": {
        "completed": ANSWER,
        **dict.fromkeys(
            ["max_output_tokens", "max_messages", "reasoning_deadline_exceeded"], CUT_OFF
        ),
        "incomplete": CUT_OFF,
        "content_filter": REFUSED,
        **dict.fromkeys(["failed", "cancelled", "steered"], FAILED),
    },
    "anthropic": {
        **dict.fromkeys(["end_turn", "stop_sequence", "tool_use"], ANSWER),
        **dict.fromkeys(["pause_turn", "compaction"], GOES_ON),
        "max_tokens": CUT_OFF,
        "refusal": REFUSED,
        "model_context_window_exceeded": OVERFLOWED,
        **dict.fromkeys(["server_timeout", "schema_enforcement_failed"], FAILED),
    },
}
every_api = pytest.mark.parametrize("api", APIS)
agents_only = pytest.mark.parametrize("host", ["whole", "streamed"], indirect=True)
one_host = pytest.mark.parametrize("host", ["whole"], indirect=True)


def test_every_stop_reason_of_the_sdks_has_an_outcome():
    incomplete, _ = get_args(IncompleteDetails.model_fields["reason"].annotation)
    listed = {
        "chat": get_args(Choice.model_fields["finish_reason"].annotation),
        "responses": get_args(ResponseStatus) + get_args(incomplete),
        "anthropic": get_args(StopReason) + get_args(BetaStopReason),
    }
    left = {word for api, words in listed.items() for word in words if word not in OUTCOMES[api]}
    assert left == {"queued", "in_progress"}  # Of the background mode, which the client refuses.


@every_api
async def test_each_stop_reason_has_its_outcome(host, provider, api):
    model, found = provider.client(api, max_retries=0), {}
    # A stream has no event that says it was cancelled.
    outcomes = {k: v for k, v in OUTCOMES[api].items() if k != "cancelled" or host.kind == "whole"}
    for reason, expected in outcomes.items():
        provider.script, provider.requests = [Reply("Half", stop=reason), " and half."], []
        if expected in (ANSWER, GOES_ON):
            found[reason] = (await host.run(model)).output
        else:
            report = await host.fault(model)
            found[reason] = report.error_type
            assert report.retryable == (expected == FAILED), reason
        assert len(provider.requests) == 1 + (expected == GOES_ON), reason
    assert found == outcomes


@every_api
async def test_refusal_has_its_words_and_runs_no_tool(host, provider, api):
    provider.script = [Reply(calls=[call("refund", euros=9)], refusal="I cannot help with that.")]
    report = await host.fault(provider.client(api))
    assert (report.error_type, report.retryable, host.refunds) == (REFUSED, False, [])
    assert report.details["refusal"] == "I cannot help with that."
    assert "I cannot help with that." in report.message


async def test_refusal_after_text_and_a_call_keeps_the_text(host, provider):
    provider.script = [Reply("Paying.", [call("refund", euros=9)], stop="refusal")]
    report = await host.fault(provider.client("anthropic"))
    assert (report.error_type, host.refunds) == (REFUSED, [])
    assert report.details == {"reason": "refusal", "text": "Paying."}


@every_api
async def test_cut_off_names_the_limit_and_keeps_the_text(host, provider, api):
    provider.script = [Reply("It costs", cut_off=True)]
    report = await host.fault(provider.client(api, max_tokens=64))
    assert (report.error_type, "max_tokens=64" in report.message) == (CUT_OFF, True)
    assert (report.details["text"], report.details["max_tokens"]) == ("It costs", 64)


async def test_text_that_a_seam_would_check_stays_out_of_the_fault(host, provider):
    provider.script = [Reply("The PIN is 1234", cut_off=True)]
    report = await host.fault(provider.client(), after_node=lambda ctx, output: "Withheld.")
    assert (report.error_type, "PIN" in report.model_dump_json()) == (CUT_OFF, False)


@agents_only
@pytest.mark.parametrize("reason", ["length", "max_tokens"])
async def test_calls_that_are_always_cut_off_never_run(host, provider, reason):
    provider.script = lambda request: Reply(calls=[call("refund", euros=9)], stop=reason)
    report = await host.fault(provider.client())
    assert (report.error_type, len(provider.requests), host.refunds) == (CUT_OFF, 3, [])


async def test_seam_may_recover_from_a_refusal_which_is_still_paid_for(host, provider):
    provider.script = [Reply(refusal="No.")]
    result = await host.run(provider.client(), on_node_error=lambda ctx, fault: fault.error_type)
    assert (result.output, result.usage.total_tokens) == (REFUSED, 15)


async def test_paused_turn_is_sent_back_and_paid_for(host, provider):
    provider.script = [Reply("Searching.", stop="pause_turn"), " Found."]
    result = await host.run(provider.client("anthropic"))
    assert (result.output, result.usage.total_tokens) == ("Searching. Found.", 30)
    last = provider.requests[1].messages[-1]
    assert (last.role, last.text) == ("assistant", "Searching.")


async def test_turn_that_pauses_for_ever_ends(host, provider):
    provider.script = lambda request: Reply("More.", stop="pause_turn")
    assert (await host.fault(provider.client("anthropic"))).error_type == CUT_OFF
    assert len(provider.requests) == 11


@agents_only
async def test_each_pause_takes_a_turn_of_the_budget(host, provider):
    provider.script = lambda request: Reply("More.", stop="pause_turn")
    report = await host.fault(provider.client("anthropic"), budget=Budget(max_turns=2))
    assert (report.error_type, len(provider.requests)) == (FaultTypes.BUDGET_EXCEEDED, 2)


async def test_answer_with_no_choices_is_the_servers_failure(host, provider):
    empty = {"id": "1", "created": 1, "model": "m", "choices": []}
    chunk = {**empty, "object": "chat.completion.chunk"}
    for events in [chunk, "[DONE]"], ["[DONE]"]:
        provider.script = [Raw({**empty, "object": "chat.completion"}, events)]
        report = await host.fault(provider.client(max_retries=0))
        assert (report.error_type, report.retryable) == (FAILED, True)


@one_host
@pytest.mark.parametrize(("status", "retryable"), [(502, True), (402, False)])
async def test_error_inside_a_200_goes_by_its_own_status(host, provider, status, retryable):
    provider.script = [Raw({"error": {"code": status, "message": "Upstream said no."}})]
    report = await host.fault(provider.client(max_retries=0))
    assert (report.retryable, report.details["status_code"]) == (retryable, status)


async def test_overflow_of_every_fallback_is_an_overflow(host, provider):
    provider.script = lambda request: TOO_LONG
    report = await host.fault(FallbackModel(*map(provider.client, APIS)))
    assert (report.error_type, report.retryable, len(provider.requests)) == (OVERFLOWED, False, 3)


async def test_one_fallback_that_may_come_back_makes_the_fault_retryable(host, provider):
    provider.script = [Failure(503), TOO_LONG]
    models = (provider.client(api, max_retries=0) for api in ("chat", "anthropic"))
    report = await host.fault(FallbackModel(*models))
    assert (report.error_type, report.retryable) == (FAILED, True)


@every_api
async def test_rate_limit_says_how_long_to_wait(host, provider, api):
    provider.script = [Failure(429, headers={"Retry-After": "437"})]
    report = await host.fault(provider.client(api, max_retries=0))
    assert (report.retryable, report.details) == (True, {"status_code": 429, "retry_after": 437})


@one_host
@pytest.mark.parametrize(
    ("failure", "error_type", "retryable"),
    [
        (Failure(400), FAILED, False),
        (Failure(429, "You exceeded your current quota.", "insufficient_quota"), FAILED, False),
        (Failure(400, "Filtered.", "content_filter"), REFUSED, False),
        (Failure(400, "the request exceeds the available context size"), OVERFLOWED, False),
        (Failure(409), FAILED, True),
        (Failure(503), FAILED, True),
    ],
)
async def test_http_error_says_whether_it_may_pass(host, provider, failure, error_type, retryable):
    provider.script = [failure]
    report = await host.fault(provider.client(max_retries=0))
    assert (report.error_type, report.retryable) == (error_type, retryable)
    assert report.details["status_code"] == failure.status
