"""Whatever is raised becomes a small report that can be sent, without its secrets."""

import enum
import random
from datetime import date
from decimal import Decimal
from functools import reduce
from itertools import pairwise
from pathlib import PurePosixPath

import pytest

from calfkit import ErrorReport, FaultTypes, NodeFaultError
from calfkit_core.faults import report_exception

SECRET = "hunter2hunter2"


def explode(*arguments):
    raise RuntimeError("hostile")


def broken(parent, *names):
    return type(f"Broken{parent.__name__}", (parent,), dict.fromkeys(names, explode))


def with_attrs(**attrs):
    error = Exception()
    vars(error).update(attrs)
    return error


class Colour(enum.Enum):
    RED = 1


class Connection:
    def __repr__(self):
        return SECRET


ERRORS = [
    ValueError,
    SystemExit,
    broken(Exception, "__str__", "__repr__"),
    broken(Exception, "__bool__", "__eq__", "__hash__"),
    type("Endless", (Exception,), {"__str__": lambda self: str(self)}),
    type("NotText", (Exception,), {"__str__": lambda self: 4}),
    type("Sly", (Exception,), {"__str__": lambda self: broken(str, "__getitem__", "encode")("x")}),
    type("Homeless", (Exception,), {"__module__": None}),
    type("Misplaced", (Exception,), {"__module__": "\udc80"}),
    type("Sealed", (Exception,), {"__cause__": property(explode, lambda self, cause: None)}),
    type("Long" * 5000, (Exception,), {}),
]
LEAVES = [
    *(None, True, -1, 2**64, 10**5000, 1.5, float("nan"), float("-inf"), 1j),
    *("", "\x00", "\udc80" * 3000, "🐄" * 50_000, b"\xff" * 50_000, list(range(5000))),
    *(
        Connection(),
        {"Authorization": SECRET},
        f"https://app:{SECRET}@db",
        Colour.RED,
        range(2**62),
    ),
    broken(int, "__abs__")(1),
    broken(str, "__str__")("x"),
    broken(dict, "items")(a=1),
    broken(list, "__iter__")([1]),
    broken(object, "__getattribute__")(),
]
TOWER = reduce(lambda inner, _: [inner], range(5000), [])
KEYS = ["a", "message", "report", "\udc80", "k" * 5000, 1, None, ("a", 1), Decimal(1)]


def any_value(rng, made, depth=0):
    kind = rng.randrange(8 if depth < 4 else 4)
    if kind < 3:
        return rng.choice(LEAVES)
    if kind == 3:
        return rng.choice(made)
    if kind == 4:
        return TOWER
    made.append(value := [] if kind == 5 else {})
    items = [any_value(rng, made, depth + 1) for _ in range(rng.randrange(5))]
    if kind == 5:
        value += items * rng.choice([1, 300])
    else:
        value |= zip(rng.sample(KEYS, len(items)), items, strict=True)
    return value


def any_exception(rng):
    errors = []
    for _ in range(rng.choice([1, 3, 12])):
        if errors and rng.random() < 0.3:
            error = BaseExceptionGroup("group", rng.choices(errors, k=rng.choice([2, 500])))
        else:
            error = rng.choice(ERRORS)(rng.choice([leaf for leaf in LEAVES if type(leaf) is str]))
        made = [error]
        vars(error).update({key: any_value(rng, made) for key in rng.sample(KEYS, 3)})
        errors.append(error)
    for error in errors:
        error.__cause__ = rng.choice(errors)
    return errors[-1]


@pytest.mark.parametrize("seed", range(4))
def test_any_exception_gives_a_bounded_report_that_survives_the_wire(seed):
    rng = random.Random(seed)
    for _ in range(25):
        error = any_exception(rng)
        report = report_exception(error)
        data = report.model_dump_json()

        assert ErrorReport.model_validate_json(data) == report
        assert report.error_type == FaultTypes.EXCEPTION
        assert report.exception.type[:100] == type(error).__name__[:100]
        assert len(data.encode()) < 1_000_000
        assert SECRET not in data


def test_attributes_keep_what_helps_and_name_the_type_of_the_rest():
    error = with_attrs(
        status=429,
        body={"max_tokens": 5, "ids": (1, 2)},
        shown=[date(2030, 1, 2), Decimal("1.50"), PurePosixPath("/a"), Colour.RED, float("nan")],
        connection=Connection(),
        message="repeated",
    )
    assert report_exception(error).exception.attrs == {
        "status": 429,
        "body": {"max_tokens": 5, "ids": [1, 2]},
        "shown": ["2030-01-02", "1.50", "/a", "Colour.RED", "nan"],
        "connection": "<Connection>",
    }


def test_a_chain_of_causes_is_kept_eight_deep_and_a_cycle_once():
    errors = [ValueError(n) for n in range(5000)]
    for error, cause in pairwise(errors):
        error.__cause__ = cause
    assert [link.message for link in report_exception(errors[0]).walk()] == list("01234567")

    errors[1].__cause__ = errors[0]
    assert [link.message for link in report_exception(errors[0]).walk()] == ["0", "1"]


def test_large_attributes_do_not_crowd_out_a_cause_even_a_false_one():
    error = with_attrs(rows=[["x" * 100] * 100] * 100)
    error.__cause__ = type("Empty", (Exception,), {"__len__": lambda self: 0})()
    assert report_exception(error).causes[0].exception.type == "Empty"


def test_a_wrapped_fault_keeps_its_type():
    error = RuntimeError("while paying")
    error.__cause__ = NodeFaultError("card.declined")
    assert report_exception(error).causes == [error.__cause__.report]


@pytest.mark.parametrize(
    "text",
    [
        f"Incorrect API key: sk-proj-{SECRET}",
        f"Authorization: Bearer {SECRET}",
        f"cannot reach postgres://app:{SECRET}@db/orders",
        f"cannot reach postgres://app:p@{SECRET}@db/orders",
        f"401 for https://api/v1?page=2&key={SECRET}&q=1",
        f"host=db password={SECRET} user=app",
        f"Settings(API_KEY='two {SECRET}')",
        f'bad body {{"access_token": "{SECRET}"}}',
        f"headers {{'authorization': 'Basic {SECRET}'}}",
        f"authorization: bearer {SECRET}",
        f"Authorization: Basic {SECRET}",
        f"Proxy-Authorization: Digest username=ada, response={SECRET}",
        f"x-api-key: {SECRET}",
        f"X-Goog-Api-Key:{SECRET}",
        f"Ocp-Apim-Subscription-Key: {SECRET}",
        f"Cookie: theme=dark; sid={SECRET}",
        f"aws_secret_access_key={SECRET}",
        f"aws_secret_access_key = {SECRET}",
        f"STRIPE_KEY={SECRET}",
        f"[(b'x-api-key', b'{SECRET}')]",
        f'"{{\\"client_secret\\": \\"{SECRET}\\"}}"',
        f"Server=db;Password=two {SECRET};Database=shop",
        f"Endpoint=sb://bus/;SharedAccessKey={SECRET}",
        f"https://store/blob?sv=1&sig={SECRET}",
        f"mysqldump --password {SECRET} shop",
        f"<Password>{SECRET}</Password>",
        f"app:{SECRET}@tcp(db:3306)/shop",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_in_any_text_is_hidden(text):
    error = with_attrs(said=[text, text.encode()])
    error.args, error.__cause__ = (text,), OSError(text)
    report = report_exception(error)
    assert SECRET not in report.model_dump_json()
    assert "[redacted]" in report.message


@pytest.mark.parametrize("name", ["headers", "X-Api-Key", "_password", "refresh_token", "Cookie"])
def test_an_attribute_with_a_secrets_name_is_hidden_at_any_depth(name):
    attrs = report_exception(with_attrs(**{name: SECRET}, inner=[{name: [SECRET]}])).exception.attrs
    assert attrs == {name: "[redacted]", "inner": [{name: "[redacted]"}]}


@pytest.mark.parametrize(
    "text",
    [
        "Unexpected token: }",
        "max_tokens=5 is too few",
        "invalid token: expired",
        "basic authentication failed for the bearer token",
        "duplicate primary key: 42",
        "connect to http://db:5432/shop failed, ask ada@example.com",
        "no key=sku in task-12345678",
        "https://example.com/@ada wrote to ada@example.com",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert report_exception(ValueError(text)).message == text
