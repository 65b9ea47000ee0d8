"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from deltafin_pipe.engine.generation import Result
from deltafin_pipe.serving.protocol.base import cached_tokens

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)  # a prefill can take an hour
_TOKEN_SECONDS = (0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 3, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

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
        self._first = histogram("first_token_seconds", "Queue and prefill time.", _SECONDS)
        self._next = histogram("next_token_seconds", "A sequence's mean step.", _TOKEN_SECONDS)

    def observe(self, result: Result) -> None:
        self.finished.labels(result.finish_reason).inc()
        if result.ids:
            self._prompt.inc(len(result.prompt_ids))
            self._cached.inc(cached_tokens(result))
            self._first.observe(result.stats["ttft_s"])
        if speed := result.stats["steady_tok_s"]:
            self._next.observe(1 / speed)
