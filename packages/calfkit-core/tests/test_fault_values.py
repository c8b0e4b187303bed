"""Faults and exceptions as values."""

import copy
import pickle

import pytest
from pydantic import ValidationError

from calfkit import ErrorReport, FaultTypes, NodeFaultError, exceptions


def report(error_type, *causes, **fields):
    return ErrorReport(error_type=error_type, causes=list(causes), **fields)


def test_the_codes_never_change():
    codes = {name: code for name, code in vars(FaultTypes).items() if name.isupper()}
    assert codes == {
        "FAULT_GROUP": "calf.fault_group",
        "EXCEPTION": "calf.exception",
        "FANOUT_ABORTED": "calf.fanout.aborted",
        "MODEL_CONTEXT_WINDOW_EXCEEDED": "calf.model.context_window_exceeded",
        "MODEL_REFUSED": "calf.model.refused",
        "MODEL_OUTPUT_CUT_OFF": "calf.model.output_cut_off",
        "DELIVERY_REJECTED": "calf.delivery.rejected",
        "DELIVERY_UNDECODABLE": "calf.delivery.undecodable",
        "DELIVERY_INTERRUPTED": "calf.delivery.interrupted",
        "DELIVERY_ABANDONED": "calf.delivery.abandoned",
        "DELIVERY_FAILED": "calf.delivery.failed",
        "SLOT_MATERIALIZATION_FAILED": "calf.slot.materialization_failed",
        "AGENT_SELF_RETRY_EXHAUSTED": "calf.agent.self_retry_exhausted",
        "BUDGET_EXCEEDED": "calf.budget.exceeded",
        "LIMIT_EXCEEDED": "calf.limit.exceeded",
        "GATE_ESCALATED": "calf.gate.escalated",
        "DEADLINE_EXCEEDED": "calf.deadline.exceeded",
        "RUN_CANCELLED": "calf.run.cancelled",
        "RUN_DUPLICATE": "calf.run.duplicate",
        "RUN_ERASED": "calf.run.erased",
        "RUN_NOT_RESUMABLE": "calf.run.not_resumable",
        "MODEL_FILE_UNSUPPORTED": "calf.model.file_unsupported",
        "SEAM_ERRORS": "calf.seam_errors",
        "FANOUT_TOPOLOGY": "calf.fanout_topology",
        "ELIDED": "calf.elided",
    }


def test_a_minted_fault_has_plain_defaults_and_an_id_of_its_own():
    one, two = NodeFaultError("shop.closed").report, NodeFaultError("shop.closed").report
    assert (one.message, one.retryable, one.details) == ("", False, {})
    assert (one.causes, one.exception, one.frame_chain) == ([], None, [])
    assert one.report_id != two.report_id


@pytest.mark.parametrize(
    ("error_type", "details", "advice"),
    [
        ("", None, "needs an error_type"),
        ("  ", None, "needs an error_type"),
        (None, None, "needs an error_type"),
        (KeyError("x"), None, "needs an error_type"),
        ("x" * 201, None, "at most 200"),
        ("calf.mine", None, "reserved prefix"),
        ("mine", {"calf.key": 1}, "reserved prefix"),
        ("mine", {"key": object()}, "cannot be written as JSON"),
        ("mine", ["key"], "are a dict"),
    ],
)
def test_a_fault_that_breaks_the_rules_cannot_be_minted(error_type, details, advice):
    with pytest.raises(ValueError, match=advice):
        NodeFaultError(error_type, details=details)


def test_details_are_copied_when_the_fault_is_minted():
    details = {"items": [1]}
    error = NodeFaultError("mine", details=details)
    details["items"].append(object())
    assert error.report.details == {"items": [1]}


@pytest.mark.parametrize(
    ("given", "kept"),
    [("x" * 10**6, "x" * 1999 + "…"), ("a\udc80", r"a\udc80"), (KeyError("x"), "'x'")],
    ids=["long", "surrogate", "not text"],
)
def test_a_message_is_clamped_and_never_refused(given, kept):
    assert NodeFaultError("mine", message=given).report.message == kept


def test_a_report_is_frozen():
    with pytest.raises(ValidationError):
        report("a").error_type = "b"


def test_walk_goes_depth_first_and_find_takes_the_first():
    first = report("x")
    top = report("top", report("a", first), report("x"), report("b"))
    assert [each.error_type for each in top.walk()] == ["top", "a", "x", "x", "b"]
    assert (top.find("x") is first, top.find("top") is top, top.find("y")) == (True, True, None)


def test_walk_ends_on_a_cycle():
    top = report("top", report("a"))
    top.causes[0].causes.append(top)
    assert [each.error_type for each in top.walk()] == ["top", "a"]


def test_a_report_from_a_newer_worker_can_be_read():
    read = ErrorReport.model_validate_json('{"error_type": "calf.new", "severity": 3}')
    assert read.error_type == "calf.new"


def test_a_faults_text_cannot_drive_a_terminal_or_forge_a_log_line():
    assert str(NodeFaultError("mine", message="é\x1b[2J\nb")) == r"mine: é\x1b[2J\nb"


def test_every_exception_has_one_root():
    for name in exceptions.__all__:
        assert issubclass(getattr(exceptions, name), exceptions.CalfkitError)
    assert not issubclass(exceptions.ClientTimeoutError, TimeoutError)


@pytest.mark.parametrize(
    "error",
    [
        NodeFaultError("mine", message="Why.", details={"a": 1}),
        exceptions.ClientTimeoutError("run-1", 2.5),
        exceptions.ClientClosedError("run-1"),
        exceptions.MissingTopicsError(iter(["a", "b"])),
    ],
)
def test_an_exception_with_fields_can_cross_to_another_process(error):
    for twin in (pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert (str(twin), vars(twin)) == (str(error), vars(error))
