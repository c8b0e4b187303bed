"""Whatever is raised, or put in a report, crosses the wire as a fault."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from calfkit import ErrorReport, FaultTypes
from calfkit_core.faults import report_exception, sendable, stripped
from calfkit_core.formats import wire
from calfkit_core.values import check_message_depth

SEEDED = settings(max_examples=100, derandomize=True, deadline=None, database=None)
SECRET = "hunter2-hunter2"


class Unprintable:
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def holding_itself(items):
    items.append(items)
    return items


TEXT = st.lists(st.sampled_from(["a", "é", "\x00", "\ud800", '"', "x" * 3000, SECRET])).map("".join)
ATOMS = TEXT | st.none() | st.integers() | st.floats() | st.binary() | st.builds(Unprintable)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(holding_itself),
        st.dictionaries(ATOMS, inner),
        st.builds(nested, inner, st.sampled_from([10, 157, 300])),
    ),
    max_leaves=5,
)
FIELDS = st.dictionaries(TEXT, VALUES, max_size=3)


@st.composite
def exceptions(draw):
    """A few exceptions that hold and cause each other, in rings too."""
    errors = []
    for kind in draw(st.lists(st.sampled_from([KeyError, OSError, SystemExit]), min_size=1)):
        error = kind(draw(VALUES))
        if errors and draw(st.booleans()):
            error = BaseExceptionGroup(draw(TEXT), [error, *errors])
        vars(error).update(draw(FIELDS))
        errors.append(error)
    for error in errors:
        error.__cause__ = draw(st.sampled_from([None, *errors]))
    return errors[-1]


def hidden(value):
    """Hypothesis prints its arguments, and these may not be printable."""
    return lambda: value


def round_trip(report):
    data = wire.ReplyMessage(correlation_id="run", report=report).encode()
    check_message_depth(data)
    return wire.decode(data).report


@SEEDED
@given(exceptions().map(hidden))
def test_any_exception_arrives_whole_bounded_and_without_its_secret(raised):
    report = report_exception(raised(), [SECRET])
    assert round_trip(report) == report
    assert (report.error_type, report.exception.type) == (
        FaultTypes.EXCEPTION,
        type(raised()).__name__,
    )
    assert len(list(report.walk())) <= 65
    assert SECRET not in report.model_dump_json()
    assert len(stripped(report).model_dump_json()) < 2000


@SEEDED
@given(TEXT, FIELDS.map(hidden), st.sampled_from([0, 1, 78, 200]))
@example("", lambda: {"a": nested(0, 157)}, 0)
@example("", lambda: {"a": nested(0, 158)}, 0)
def test_any_report_can_be_sent_and_keeps_its_identity(message, details, depth):
    report = ErrorReport(error_type="shop.closed", message=message)
    report.details.update(details())
    for _ in range(depth):
        report = ErrorReport(error_type="shop.closed", causes=[report])
    sent = sendable(report)
    assert round_trip(sent) == sent
    assert (sent.error_type, sent.report_id) == (report.error_type, report.report_id)
    assert FaultTypes.ELIDED in sent.details or len(list(sent.walk())) == depth + 1
