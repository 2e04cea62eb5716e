"""The Prometheus metrics of a service. No metric or label contains personal data."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fvedge.runtime import Event, Reason
from fvedge.service.door import DoorController

_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)


class _HealthCollector:
    """Converts the health report to metrics at each scrape."""

    def __init__(self, service: DoorController) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        health = self._service.get_health()
        yield GaugeMetricFamily("fvedge_problems", "Problems in the health report.", len(health.problems))
        yield GaugeMetricFamily("fvedge_warnings", "Warnings in the health report.", len(health.warnings))
        yield GaugeMetricFamily("fvedge_camera_up", "1 if the camera delivers frames.", not self._service.camera.fault)
        yield CounterMetricFamily("fvedge_frames", "Frames analyzed.", health.frame_count)
        outputs = GaugeMetricFamily("fvedge_output_up", "1 if the output has no error.", labels=["output"])
        for name, error in health.outputs.items():
            outputs.add_metric([name], not error)
        yield outputs


def create_metrics_registry(service: DoorController) -> CollectorRegistry:
    """Create the metrics of a service, and subscribe them to its decisions.

    Args:
        service: The service to observe.

    Returns:
        A registry with the decision, health and process metrics.
    """
    registry = CollectorRegistry()
    decisions = Counter("fvedge_decisions", "Access decisions. A grant is `match`.", ["reason"], registry=registry)
    latency = Histogram(
        "fvedge_decision_latency_seconds",
        "Time from the deciding frame's arrival to the dispatch of the decision.",
        buckets=_LATENCY_BUCKETS_S,
        registry=registry,
    )
    for reason in Reason:  # `rate` misses the first increment of a series that did not start at 0
        decisions.labels(reason.value)

    def record_decision(event: Event, latency_s: float) -> None:
        decisions.labels(event.reason).inc()
        latency.observe(latency_s)

    service.add_decision_listener(record_decision)
    registry.register(_HealthCollector(service))
    ProcessCollector(registry=registry)
    return registry
