"""What /metrics reports."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deltafin_pipe.engine.generation import Result
from deltafin_pipe.readers.ipc.messages import DriveState
from deltafin_pipe.serving.protocol.base import cached_tokens

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)  # a prefill can take an hour
_TOKEN_SECONDS = (0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 3, 5, 10, 30)


class _Drives(Collector):
    def __init__(self, states: Callable[[], Sequence[DriveState]]) -> None:
        self._states = states

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily(
            "deltafin_pipe_drive_up", "1 while it can serve all that it holds.", labels=["drive"]
        )
        failed = CounterMetricFamily(
            "deltafin_pipe_drive_failed_reads", "Since the engine started.", labels=["drive"]
        )
        for drive in self._states():
            label = [drive.path.encode(errors="replace").decode()]  # a path need not be UTF-8
            up.add_metric(label, drive.problem is None)
            failed.add_metric(label, drive.failed_reads)
        yield from (up, failed)


class Metrics:
    def __init__(self, drives: Callable[[], Sequence[DriveState]]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Drives(drives))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "deltafin_pipe", registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, (), "deltafin_pipe", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, (), "deltafin_pipe", registry=registry, buckets=buckets)

        self.responses = counter("http_responses", "HTTP responses.", "route", "status")
        self.finished = counter("sequences_finished", "Sequences that ended.", "reason")
        self.restarts = counter("engine_restarts", "Times the engine was started again.")
        self.up = gauge("engine_up", "1 while the engine takes requests.")
        self.running = gauge("sequences_running", "Sequences that share the passes.")
        self.waiting = gauge("sequences_waiting", "Sequences in the queue.")
        self.generated = counter("generated_tokens", "Tokens generated.")
        self._prompt = counter("prompt_tokens", "Tokens of prompts that were prefilled.")
        self._cached = counter("cached_tokens", "Those of them whose state was reused.")
        self._proposed = counter("draft_tokens_proposed", "Tokens that were drafted.")
        self._accepted = counter("draft_tokens_accepted", "Those that the model agreed with.")
        self._first = histogram("first_token_seconds", "Queue and prefill time.", _SECONDS)
        self._next = histogram("next_token_seconds", "A sequence's mean step.", _TOKEN_SECONDS)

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
