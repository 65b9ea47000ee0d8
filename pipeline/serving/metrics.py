"""What /metrics reports."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deltafin_pipe.engine.core import EngineCore
from deltafin_pipe.engine.generation import Result
from deltafin_pipe.engine.status import ACTIVITIES, DriveStatus
from deltafin_pipe.serving.protocol.base import cached_tokens

_PREFIX = "deltafin_pipe"
_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)  # a prefill can take an hour
_TOKEN_SECONDS = (0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 3, 5, 10, 30)


# The engine's counters: each one's name here, its name in the engine, and its meaning.
_DRIVE_COUNTERS = (
    ("drive_read_bytes", "bytes_read", "Bytes that the drive has read."),
    ("drive_reads", "reads", "Reads that succeeded."),
    ("drive_read_seconds", "latency_s", "The total time of the reads that succeeded."),
    ("drive_busy_seconds", "busy_s", "Time with a read in flight."),
    ("drive_finished_last", "finished_last", "Layers in which the drive finished last."),
)
_DRIVE_GAUGES: tuple[tuple[str, Callable[[DriveStatus], float], str], ...] = (
    ("drive_up", lambda drive: drive.problem is None, "1 while all its files can be read."),
    ("drive_slow", lambda drive: drive.health == "slow", "1 while it is far below its best speed."),
    ("drive_readers", lambda drive: drive.readers, "The drive's reader count."),
)
_EXPERT_COUNTERS = (
    ("experts_needed", "decode.experts_needed", "Experts that decode passes used."),
    ("expert_cache_hits", "decode.cache_hits", "Experts that decode found in the cache."),
    ("experts_predicted", "prediction.sought", "Experts needed in layers with a prediction."),
    ("experts_predicted_right", "prediction.found", "Needed experts that were predicted."),
)


class _Engine(Collector):
    """The live status and its counters, which start again from 0 when the engine restarts."""

    def __init__(self, core: Callable[[], EngineCore]) -> None:
        self._core = core

    def collect(self) -> Iterator[Metric]:
        core = self._core()
        status, totals = core.status(), core.totals()
        for name, key, text in _EXPERT_COUNTERS:
            yield CounterMetricFamily(f"{_PREFIX}_{name}", text, totals[key])
        values: Mapping[str, float]
        for name, key, text in _DRIVE_COUNTERS:
            values = {d.path: totals[f"drive.{n}.{key}"] for n, d in enumerate(status.drives)}
            yield _labelled(CounterMetricFamily, name, text, "drive", values)
        failed = {drive.path: drive.failed_reads for drive in core.drives}
        text = "Reads that failed."
        yield _labelled(CounterMetricFamily, "drive_failed_reads", text, "drive", failed)
        for name, read, text in _DRIVE_GAUGES:
            values = {drive.path: read(drive) for drive in status.drives}
            yield _labelled(GaugeMetricFamily, name, text, "drive", values)
        for phase in ("prefill", "decode"):
            values = {activity: totals[f"{phase}.{activity}_s"] for activity in ACTIVITIES}
            text = f"Time in {phase}, spent computing or waiting for reads."
            yield _labelled(CounterMetricFamily, f"{phase}_seconds", text, "activity", values)
        text = "The parts of the memory plan."
        yield _labelled(GaugeMetricFamily, "memory_bytes", text, "part", status.memory)


def _labelled(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(f"{_PREFIX}_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key.encode(errors="replace").decode()], value)  # a path may not be UTF-8
    return family


class Metrics:
    def __init__(self, core: Callable[[], EngineCore]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Engine(core))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, _PREFIX, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, (), _PREFIX, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, (), _PREFIX, registry=registry, buckets=buckets)

        self.responses = counter("http_responses", "HTTP responses.", "route", "status")
        self.finished = counter("sequences_finished", "Sequences that ended.", "reason")
        self.restarts = counter("engine_restarts", "Times the engine was started again.")
        self.up = gauge("engine_up", "1 while the engine takes requests.")
        self.running = gauge("sequences_running", "Sequences that share the passes.")
        self.waiting = gauge("sequences_waiting", "Sequences in the queue.")
        self.generated = counter("generated_tokens", "Tokens generated.")
        self._prompt = counter("prompt_tokens", "Tokens of prompts that were prefilled.")
        self._cached = counter("cached_tokens", "Prompt tokens whose state was reused.")
        self._proposed = counter("draft_tokens_proposed", "Tokens that were drafted.")
        self._accepted = counter("draft_tokens_accepted", "Drafted tokens that were accepted.")
        self._first = histogram("first_token_seconds", "Queue and prefill time.", _SECONDS)
        self._next = histogram("next_token_seconds", "Mean time between tokens.", _TOKEN_SECONDS)

    def observe(self, result: Result) -> None:
        self.finished.labels(result.finish_reason).inc()
        self._proposed.inc(result.stats["draft"]["proposed"])
        self._accepted.inc(result.stats["draft"]["accepted"])
        if result.ids or result.finish_reason == "length":  # the request finished its prefill
            self._prompt.inc(len(result.prompt_ids))
            self._cached.inc(cached_tokens(result))
        if result.ids:
            self._first.observe(result.stats["ttft_s"])
        if speed := result.stats["steady_tok_s"]:
            self._next.observe(1 / speed)
