"""A worker's metrics. Without an OpenTelemetry SDK they do nothing."""

import os
from collections import Counter
from typing import TypeAlias

from opentelemetry import metrics

_meter = metrics.get_meter("calfkit")

Labels: TypeAlias = tuple[tuple[str, str], ...]


class Gauge:
    """The sum of the latest readings of every worker in this process."""

    def __init__(self, name: str, unit: str, description: str) -> None:
        self._readings: dict[object, Counter[Labels]] = {}
        _meter.create_observable_gauge(name, [self._observe], unit, description)

    def set(self, source: object, readings: Counter[Labels]) -> None:
        self._readings[source] = readings

    def withdraw(self, source: object) -> None:
        self._readings.pop(source, None)

    def _observe(self, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        total: Counter[Labels] = Counter()
        for readings in self._readings.copy().values():  # An SDK asks from a thread of its own.
            total.update(readings)
        return [metrics.Observation(value, dict(labels)) for labels, value in total.items()]


steps = _meter.create_counter("calfkit.steps", "{step}", "Inputs handled.")
step_duration = _meter.create_histogram("calfkit.step.duration", "s", "Time to decide one step.")
faults = _meter.create_counter("calfkit.faults", "{fault}", "Frames that ended in a fault.")
open_frames = _meter.create_up_down_counter("calfkit.frames.open", "{frame}", "Open frames.")
waiting_frames = Gauge("calfkit.frames.waiting", "{frame}", "Open frames that wait.")
lag = Gauge("calfkit.lag", "{record}", "Records from the oldest unfinished one on.")
restores = _meter.create_counter("calfkit.restores", "{restore}", "Partitions restored.")
restore_duration = _meter.create_histogram(
    "calfkit.restore.duration",
    "s",
    "Time to restore one partition.",
    explicit_bucket_boundaries_advisory=[0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300],
)
dead_letters = _meter.create_counter("calfkit.dead_letters", "{record}", "Dead letters written.")


def has_sdk() -> bool:
    """Whether anything but the API's own idle provider receives the metrics."""
    return not type(metrics.get_meter_provider()).__module__.startswith(metrics.__name__)


def captures_content() -> bool:
    """Whether the user has asked for prompts and answers in spans."""
    setting = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return setting.strip().lower() in ("true", "1", "span_only", "span_and_event")
