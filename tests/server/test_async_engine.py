"""What the routes see of the engine's thread."""

import asyncio
import threading

from servers import generate

from graftlm.server.async_engine import AsyncRequest


def test_a_route_waits_for_the_end_of_the_step_that_finished_its_request(client, monkeypatch):
    """Within that step, a text that misses a rule has an outcome which is then withdrawn."""
    news, tries_again, has_read = AsyncRequest.news, AsyncRequest.tries_again, threading.Event()

    async def wake_within_the_step(request):
        await (asyncio.sleep(0.001) if request.outcome is None else news(request))

    def withdraw_late(request):
        early.append(has_read.wait(0.1))
        return tries_again(request)

    early, results = [], AsyncRequest.results
    monkeypatch.setattr(AsyncRequest, "news", wake_within_the_step)
    monkeypatch.setattr(AsyncRequest, "tries_again", withdraw_late)
    monkeypatch.setattr(AsyncRequest, "results", lambda request: has_read.set() or results(request))
    assert (generate(client, "colours", {"colour": "red"})["text"], early) == ("apple", [False])
