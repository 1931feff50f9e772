"""The server's counts and timings, for Prometheus."""

import time
from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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

    async def count(self, routes: Collection[str], app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """A middleware that counts and times all answers, the guard's refusals too."""
        start, status = time.monotonic(), 499  # That stays if the client leaves without an answer.

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, send_and_note_status)
        finally:
            route = scope["path"] if scope["path"] in routes else "other"
            self.requests.labels(route, status).inc()
            self.seconds.labels(route).observe(time.monotonic() - start)
