"""Servers on loopback, for tests."""

import base64
import json
import threading
import time
from contextlib import contextmanager

import httpx
from media_samples import image_bytes, noise, sound_bytes, tone

from graftlm.config.serving import Serving
from graftlm.config.settings import Running
from graftlm.server.server import open_server

SHOP = {"size": "S", "price": "59.90", "note": "one two", "place": [1.0, 2.0]}
ODD = "<b onclick='x'>\"a=$b\"</b>"
PHOTO, SOUND = image_bytes(noise(1)), sound_bytes(tone(0.2))
BRIEF = {"summary_rows": 0, "decoding": {"max_new_tokens": 5}}  # Training settings for a model that learns nothing.
ENDLESS = {"min_new_tokens": 200, "max_new_tokens": 200, "beams": 1}


@contextmanager
def serving(*folders, engine="auto", device="cpu", lm=None, **settings):
    """Gives a client. Its `server` is the running one."""
    running = Running(device=device, engine=engine, lm=lm)
    server, listening, address = open_server(folders, Serving(port=0, **settings), running)
    (thread := threading.Thread(target=server.run, args=([listening],))).start()
    try:
        with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
            client.server, client.state, client.address = server, server.state, address
            wait_until(lambda: server.started)
            yield client
    finally:
        server.should_exit = True
        thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def paused(client):
    """Holds the engine before its next turn. Each release of what it gives allows one more."""
    engine, turns = client.state.engine, threading.Semaphore(0)
    turn = engine._turn
    engine._turn = lambda: (turns.acquire(), turn())
    try:
        yield turns
    finally:
        del engine._turn
        turns.release()


def metric(client, name, **labels):
    return client.state.metrics.registry.get_sample_value(f"graftlm_{name}", labels) or 0


def generate(client, model, inputs, **settings):
    response = client.post("/v1/generate", json={"model": model, "inputs": inputs, **settings})
    assert response.status_code == 200, response.text
    if not settings.get("stream"):
        return response.json()
    *events, last = (line.removeprefix("data: ") for line in response.text.strip().split("\n\n"))
    assert (last, response.headers["content-type"]) == ("[DONE]", "text/event-stream; charset=utf-8")
    return list(map(json.loads, events))


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def encoded(data, sort=None):
    return (f"data:{sort};base64," if sort else "") + base64.b64encode(data).decode()
