"""The counts behind `ctx.retry`, which a `ToolContext` and pydantic-ai define differently."""

from collections.abc import Sequence
from typing import Any

from calfkit_core.content.parts import TextPart, is_invalid_call, is_retry, retry_text_part
from calfkit_worker.contract.context import StepState, ToolCallResult

_FAILED_TURNS = "retries"
"""By tool, the turns in a row in which a call to it failed or was denied."""
_SINCE_A_SUCCESS = "model_retries"
"""By tool, the turns since its last success in which it asked the model to try again."""
_FINAL = "calf.tool_failed"


def progress_for(tool: str, step: StepState, *, as_library: bool) -> dict[str, Any]:
    """Return the fields of a `ToolCallRef` that say how far the run has come."""
    if not as_library:
        return {"retry": step.memo.get(_FAILED_TURNS, {}).get(tool, 0)}
    retry = step.memo.get(_SINCE_A_SUCCESS, {}).get(tool, 0)
    return {"retry": retry, "turn": step.memo["turn"], "spent": step.spent}


def count_retries(memo: dict[str, Any], results: Sequence[ToolCallResult]) -> None:
    succeeded = {result.call.name for result in results if result.outcome == "success"}
    failed = {result.call.name for result in results if result.outcome != "success"}
    retried = {result.call.name for result in results if result.call.turn and _asks_again(result)}
    in_a_row, since = memo.pop(_FAILED_TURNS, {}), memo.pop(_SINCE_A_SUCCESS, {})
    kept = {name: count for name, count in since.items() if name not in succeeded}
    counts = {
        _FAILED_TURNS: {name: in_a_row.get(name, 0) + 1 for name in failed},
        _SINCE_A_SUCCESS: kept | {name: since.get(name, 0) + 1 for name in retried},
    }
    memo |= {key: by_tool for key, by_tool in counts.items() if by_tool}


def final_failure_part(message: str) -> TextPart:
    """Make an error that the model sees, and that uses none of the tool's `max_retries`."""
    return TextPart(message, metadata={**(retry_text_part(message).metadata or {}), _FINAL: True})


def _asks_again(result: ToolCallResult) -> bool:
    if result.denied or result.fault:
        return is_invalid_call(result.parts)
    return is_retry(result.parts) and _FINAL not in (result.parts[0].metadata or {})
