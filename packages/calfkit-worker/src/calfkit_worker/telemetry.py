"""A worker's metrics. Without an OpenTelemetry SDK they do nothing."""

import os

from opentelemetry import metrics

_meter = metrics.get_meter("calfkit")

steps = _meter.create_counter("calfkit.steps", "{step}", "Inputs handled.")
step_duration = _meter.create_histogram("calfkit.step.duration", "s", "Time to decide one step.")
faults = _meter.create_counter("calfkit.faults", "{fault}", "Frames that ended in a fault.")
open_frames = _meter.create_up_down_counter("calfkit.frames.open", "{frame}", "Open frames.")
tokens = _meter.create_histogram("gen_ai.client.token.usage", "{token}", "Tokens of one turn.")
turn_duration = _meter.create_histogram(
    "gen_ai.client.operation.duration", "s", "Time of one model turn."
)


def captures_content() -> bool:
    """Whether the user has asked for prompts and answers in spans."""
    setting = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return setting.strip().lower() in ("true", "1", "span_only", "span_and_event")
