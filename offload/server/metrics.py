"""What `/metrics` reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offload.answer import Usage
from offload.model import Model

_SECONDS = tuple(round(0.005 * 2**power, 3) for power in range(17))


class Metrics(Collector):
    def __init__(self, model: Model):
        self._model, self.registry = model, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"offload_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"offload_{name}", meaning, registry=self.registry, buckets=_SECONDS)

        self.responses = counter("http_responses", "Responses begun.", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of the answers that began.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._new_tokens = counter("generated_tokens", "Tokens of answers.")
        self._first_token = histogram("first_token_seconds", "Time to the first token, waiting included.")
        self._next_token = histogram("token_seconds", "Each answer's mean time between tokens.")

    def count_answer(self, usage: Usage) -> None:
        if usage.new_tokens:
            self._prompt_tokens.inc(usage.prompt_tokens)
            self._cached_tokens.inc(usage.cached_tokens)
            self._new_tokens.inc(usage.new_tokens)
            self._first_token.observe(usage.first_token_seconds)
        if usage.decode_tps:
            self._next_token.observe(1 / usage.decode_tps)

    def collect(self) -> Iterator[Metric]:
        status = self._model.status()
        waiting = sum(request.state == "waiting" for request in status.requests)
        yield GaugeMetricFamily(
            "offload_requests_running", "With a place in the step.", len(status.requests) - waiting
        )
        yield GaugeMetricFamily("offload_requests_waiting", "Waiting for a place or for KV.", waiting)
        yield GaugeMetricFamily("offload_kv_pages", "Pages of KV in the plan.", status.pages)
        yield GaugeMetricFamily("offload_kv_pages_held", "Pages that requests hold.", status.held_pages)
        yield CounterMetricFamily("offload_steps", "Passes through the model.", status.steps)
        yield CounterMetricFamily(
            "offload_preemptions", "Times a request gave up its KV.", status.preemptions
        )


class CountResponses:
    def __init__(self, app: ASGIApp, metrics: Metrics):
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")  # never a client's own text
                self._metrics.responses.labels(route, message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counted)
