"""Requests made up from `/openapi.json` get the replies that it describes."""

import asyncio

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

CHECKS = [
    schemathesis.checks.not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


def try_operation(operation, known, examples):
    @seed(18)
    @settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(*map(operation.as_strategy, GenerationMode)), st.data())
    def try_case(case, data):
        # A made-up name finds nothing, so most cases are given a real one.
        for name, value in (case.path_parameters or {}).items():
            case.path_parameters[name] = data.draw(st.sampled_from([*known.get(name, []), value]))
        login = data.draw(st.sampled_from(["olga", "ada"]))
        case.call_and_validate(headers={"Authorization": f"Bearer {login}"}, checks=CHECKS)

    try_case()


async def test_no_reply_is_a_500_or_breaks_the_description(served, subtests):
    runs = [await served.start("ada", prompt, wait=True) for prompt in ("track it", "collect it")]
    await served.start("ada", "refund it")
    ids = [*(run["id"] for run in runs), (await served.approval())["id"]]
    known = {"name": ["desk", "labeller"], "id": ids}

    schema = schemathesis.openapi.from_dict((await served[""].get("/openapi.json")).json())
    schema.config.update(base_url=served.url, request_timeout=60)
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) >= 14
    for operation in operations:
        with subtests.test(operation.label):
            await asyncio.to_thread(try_operation, operation, known, 15)
