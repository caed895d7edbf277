"""What `/metrics` tells Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pipeactor.serving.engine.engine import Engine

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100)


class Metrics(Collector):
    """One server's. Those of the engine are read when they are asked for, without any message."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.registry = own = CollectorRegistry()
        self.responses = Counter(
            "pipeactor_responses", "Responses under /v1, by status", ["status"], registry=own
        )
        self.prompt_tokens = Counter("pipeactor_prompt_tokens", "Tokens of prompts", registry=own)
        self.generated_tokens = Counter(
            "pipeactor_generated_tokens", "Tokens of replies that have ended", registry=own
        )
        self.first_token = Histogram(
            "pipeactor_first_token_seconds",
            "From a request to the first part of its reply",
            buckets=_SECONDS,
            registry=own,
        )
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        engine = self.engine
        yield GaugeMetricFamily(
            "pipeactor_ready", "Whether it is", bool(engine and engine.is_ready)
        )
        if engine is None:
            return
        scheduler = engine.scheduler
        for name, meaning, value in [
            ("sequences_running", "Choices that hold pages", len(scheduler.running)),
            ("sequences_waiting", "Choices that wait for their turn", len(scheduler.waiting)),
            ("cache_pages", "Pages of the KV cache", scheduler.pool.size),
            ("cache_pages_used", "Pages that running choices hold", scheduler.pool.in_use),
        ]:
            yield GaugeMetricFamily(f"pipeactor_{name}", meaning, value)
        for name, meaning, value in [
            ("reused_tokens", "Tokens of prompts that were in the cache", scheduler.reused_tokens),
            ("preemptions", "Choices that gave up their pages", scheduler.preemptions),
            ("recoveries", "Times that the cache was lost and made again", engine.recoveries),
        ]:
            yield CounterMetricFamily(f"pipeactor_{name}", meaning, value)
