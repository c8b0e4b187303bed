"""How a run's steps and faults read."""

import json
from collections.abc import Iterator

from calfkit_cli.output.text import one_line, visible
from calfkit_client.control.approvals import PendingApproval
from calfkit_core.content.parts import text_of
from calfkit_core.events import Usage
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.run_events import ToolResultEvent

PREVIEW_CHARS = 160
OUTCOME_STYLES = {"success": "green", "failed": "red", "denied": "yellow"}


def call_text(name: str, args: object, limit: int | None = PREVIEW_CHARS) -> str:
    """With no limit, it shows the arguments exactly."""
    if isinstance(args, dict):
        args = ", ".join(
            f"{key if key.isidentifier() else _json(key)}={_json(value)}"
            for key, value in args.items()
        )
    text = str(args or "")
    return f"{one_line(name)}({one_line(text, limit) if limit else visible(text)})"


def request_text(approval: PendingApproval) -> str:
    """All of it: nobody should allow what they could not read."""
    detail = approval.request.detail
    return call_text(approval.request.tool, detail.get("args") or _without_ids(detail), None)


def _without_ids(detail: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in detail.items() if name not in ("args", "tool_call_id")}


def result_text(event: ToolResultEvent) -> str:
    text = one_line(text_of(event.parts), PREVIEW_CHARS)
    return text if event.outcome == "success" else f"{event.outcome}: {text}"


def fault_text(report: ErrorReport) -> str:
    origin = f" in {report.origin_node_id}" if report.origin_node_id else ""
    words = [report.error_type + origin, report.exception and report.exception.type, report.message]
    return one_line(": ".join(word for word in words if word))


def fault_lines(report: ErrorReport, depth: int = 0) -> Iterator[str]:
    """The fault, and under it each of its causes."""
    yield "  " * depth + ("caused by " if depth else "") + fault_text(report)
    for cause in report.causes:
        yield from fault_lines(cause, depth + 1)


def usage_text(usage: Usage) -> str:
    figures = [
        f"{usage.input_tokens or 0:,} tokens in, {usage.output_tokens or 0:,} out"
        if usage.input_tokens or usage.output_tokens
        else "",
        f"${usage.cost_usd:.4f}" if usage.cost_usd is not None else "",
    ]
    return ", ".join(filter(None, figures))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
