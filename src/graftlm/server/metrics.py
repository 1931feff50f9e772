"""The server's counts and timings, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        shared: dict = {"namespace": "graftlm", "registry": self.registry}
        self.requests = Counter("requests", "Answered requests.", ["route", "status"], **shared)
        self.seconds = Histogram("request_seconds", "Time to an answer's end.", ["route"], buckets=SECONDS, **shared)
        self.first_token = Histogram("first_token_seconds", "Time to a first token.", buckets=SECONDS, **shared)
        self.input_tokens = Counter("input_tokens", "Tokens and vectors of inputs.", ["model"], **shared)
        self.output_tokens = Counter("output_tokens", "Tokens of finished candidates.", ["model"], **shared)
        self.steps = Counter("steps", "Steps of requests that have ended or were cancelled.", ["model"], **shared)
        self.cancelled = Counter("cancelled", "Requests whose client left.", **shared)
        self.waiting = Gauge("waiting", "Requests that wait for a place in the batch.", **shared)
        self.running = Gauge("running", "Requests that have a place.", **shared)
        self.batch = Histogram("batch_requests", "Requests in a step.", buckets=(1, 2, 4, 8, 16, 32, 64), **shared)
