"""docs/examples/support_desk.py, run as its docstring says."""

import sys
from pathlib import Path

from harness.provider import Provider, call

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "support_desk.py"


async def test_the_script_prints_each_step_and_the_answer(processes):
    script = [
        call("handoff_to_agent", name="refunds", message="Charged twice."),
        call("refund", order="a-1001", charge="ch_2"),
        "You have $49 back.",
    ]
    with Provider(script) as provider:
        process = processes.spawn(sys.executable, EXAMPLE, "I paid twice.", env=provider.env)
        await process.wait()
    assert process.output.splitlines() == [
        "triage hands over to refunds",
        "refunds calls 'refund' with {'order': 'a-1001', 'charge': 'ch_2'}",
        "refunds: You have $49 back.",
    ]
    assert provider.requests[-1].results == ["Refunded $49.00."]
