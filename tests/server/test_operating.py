"""The key, the limits, metrics and shutting down."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import httpx
import pytest
from media_samples import image_bytes, noise, sound_bytes, tone
from prometheus_client.parser import text_string_to_metric_families
from servers import ENDLESS, SHOP, encoded, generate, metric, paused, refusal, serving, wait_until

from graftlm.config.serving import Serving
from graftlm.config.settings import Running
from graftlm.server import server
from graftlm.web import guard, startup

RED = {"inputs": {"colour": "red"}}


@pytest.fixture(scope="module")
def locked(folders):
    with ExitStack() as running:
        with patch.dict(os.environ, GRAFTLM_API_KEY="secret"):
            client = running.enter_context(serving(folders["colours"]))
        yield client


def test_a_key_guards_all_that_shows_a_model(locked):
    for wrong in ({}, {"Authorization": "Bearer secrets"}, {"Authorization": "Bearer é".encode()}):
        assert refusal(locked.post("/v1/generate", json=RED, headers=wrong))[0] == 401
        for path in ("/v1/models", "/metrics", "/openapi.json", "/docs"):
            assert locked.get(path, headers=wrong).status_code == 401
    assert locked.post("/v1/generate", json=RED, headers={"Authorization": "Bearer secret"}).json()["text"] == "apple"
    assert [locked.get(path).status_code for path in ("/", "/health")] == [200, 200]
    assert "securitySchemes" in locked.get("/openapi.json", auth=("", "secret")).json()["components"]
    assert locked.post("/v1/generate", json=RED, auth=("", "secret")).status_code == 401


def test_another_sites_page_cannot_use_a_server_without_a_key(client):
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://other.example"}):
        status, message = refusal(client.post("/v1/generate", json=RED, headers=headers))
        assert status == 403 and "Another site's page" in message
    status, message = refusal(client.get("/v1/models", headers={"Host": "other.example"}))
    assert status == 403 and "the name 'other.example'" in message
    assert client.head("/health").status_code == 200


def test_an_engine_that_dies_stops_the_server(folders):
    with serving(folders["colours"]) as client:
        client.state.engine._turn = lambda: 1 / 0
        status, message = refusal(client.post("/v1/generate", json=RED))
        assert status == 503 and "shutting down" in message
        wait_until(lambda: not client.server.servers[0].is_serving())


def test_listening_beyond_loopback_without_a_key_warns(tmp_path, monkeypatch, capsys):
    for outside, key, warned in ((False, None, False), (True, "secret", False), (True, None, True)):
        if outside:
            monkeypatch.setattr(server, "is_loopback", lambda _: False)
        server.open_server([tmp_path], Serving(port=0, api_key=key, watch=True), Running())[1].close()
        assert ("Anyone who can reach" in capsys.readouterr().err) == warned


@pytest.fixture(scope="module")
def strict(folders):
    limits = {"max_body_mb": 0.1, "max_pixels": 1000, "max_seconds": 1, "max_tokens": 8, "max_candidates": 2}
    with serving(folders["shop"], max_queue=2, max_characters=99, max_numbers=20, max_vectors=30, **limits) as client:
        yield client


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"inputs": {"note": "a" * 200_000}}, 413, "larger than 0.1 MB"),
        ({"inputs": {"note": "a" * 100}}, 422, "the limit is 99"),
        ({"inputs": {"photo": encoded(image_bytes(noise(size=(40, 26))))}}, 422, "the limit is 1,000"),
        ({"inputs": {"sound": encoded(sound_bytes(tone(1.1)))}}, 422, "the limit is 1 seconds"),
        ({"inputs": {"place": [[1, 2]] * 11}}, 422, "22 numbers"),
        ({"inputs": {"photo": [encoded(image_bytes(noise(size=(4, 4))))] * 4}}, 422, "40 vectors"),
        ({"max_new_tokens": 9}, 422, "at most 8 tokens"),
        ({"min_new_tokens": 9}, 422, "at most 8 tokens"),
        ({"beams": 3}, 422, "may have 2"),
        ({"stop": ["a"] * 17}, 422, "at most 16"),
    ],
)
def test_limits_are_refused_without_a_turn(strict, body, status, words):
    with paused(strict):
        answer = refusal(strict.post("/v1/generate", json={"inputs": SHOP} | body))
    assert (answer[0], words in answer[1]) == (status, True)


def test_other_ways_past_the_limits(strict):
    assert strict.post("/v1/generate", content=(b" " * 50_000 for _ in range(3))).status_code == 413
    assert strict.post("/v1/generate", files={"photo": bytes(200_000)}).status_code == 413
    assert "at most 8" in refusal(strict.post("/v1/score", json={"inputs": SHOP, "text": "one " * 9}))[1]
    assert "may have 2" in refusal(strict.post("/v1/completions", json={"prompt": ["size: S"] * 3}))[1]
    assert len(generate(strict, "shop", SHOP, logprobs=True)["tokens"]) == 8  # the model stores 12


def test_a_full_queue_is_refused_and_empties(strict):
    with ThreadPoolExecutor(2) as pool, paused(strict):
        waiting = [pool.submit(generate, strict, "shop", SHOP) for _ in range(2)]
        wait_until(lambda: metric(strict, "waiting") == 2)
        response = strict.post("/v1/generate", json={"inputs": SHOP})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert strict.get("/health").raise_for_status().json() == {"status": "busy"}
    assert waiting[0].result() == waiting[1].result() == generate(strict, "shop", SHOP)


def test_a_body_that_never_comes_gives_up_its_place(strict, monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.05)
    with socket.create_connection((strict.base_url.host, strict.base_url.port)) as connection:
        connection.sendall(b"POST /v1/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert b" 408 " in connection.recv(100)


def test_stalled_bodies_take_no_place_in_the_queue(strict):
    alone = generate(strict, "shop", SHOP)["text"]
    connections = [socket.create_connection((strict.base_url.host, strict.base_url.port)) for _ in range(4)]
    for connection in connections:
        connection.sendall(b"POST /v1/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
    wait_until(lambda: len(strict.server.server_state.tasks) >= 4)
    assert generate(strict, "shop", SHOP)["text"] == alone
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea"])
def test_a_half_sent_request_is_closed(strict, monkeypatch, sent):
    monkeypatch.setattr(startup, "HEADER_SECONDS", 0.2)
    with socket.create_connection((strict.base_url.host, strict.base_url.port), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read().count(b" 200 ") <= sent.count(b"/health")


def test_the_api_page_loads_nothing_from_elsewhere(locked):
    page = locked.get("/docs", auth=("", "secret"))
    files = re.findall(r'(?:src|href)="([^"]+)"', page.text)
    assert "://" not in page.text and [locked.get(path).status_code for path in files] == [200] * 3
    assert "default-src" not in page.headers["content-security-policy"]  # That would stop its inline script.
    assert "default-src 'self'" in locked.get("/").headers["content-security-policy"]


def test_metrics_count_requests_and_tokens(folders):
    with serving(folders["colours"]) as client:
        tokens = generate(client, None, {"colour": "red"}, logprobs=True)["tokens"]
        client.post("/v1/generate", json={})
        client.get("/no/such/page")
        families = text_string_to_metric_families(client.get("/metrics").text)
        found = {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }
    for route, status in (("/v1/generate", "200"), ("/v1/generate", "422"), ("other", "404")):
        assert found["graftlm_requests_total", route, status] == 1
    assert found["graftlm_output_tokens_total", "colours"] == len(tokens)
    assert found["graftlm_first_token_seconds_count",] == 1


@pytest.mark.parametrize(("grace", "status"), [(60, 200), (0, 503)])
def test_shutting_down_answers_what_is_running(folders, grace, status):
    with serving(folders["shop"], grace_seconds=grace) as client, ThreadPoolExecutor(1) as pool:
        with paused(client):
            answer = pool.submit(client.post, "/v1/generate", json={"inputs": SHOP} | ENDLESS)
            wait_until(lambda: metric(client, "waiting"))
            client.server.should_exit = True
            wait_until(lambda: not client.server.servers[0].is_serving() and client.state.engine.alive == bool(grace))
        assert answer.result().status_code == status


@pytest.mark.slow
def test_the_command_serves_and_ends_cleanly_on_sigterm(folders):
    words = [sys.executable, "-m", "graftlm", "serve", folders["colours"], "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = process.stderr.readline().split(" at ")[1].split(". ")[0]
            assert address.startswith("http://127.0.0.1:")
            assert httpx.post(f"{address}/v1/generate", json=RED, trust_env=False, timeout=60).json()["text"] == "apple"
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (0, "The server has stopped.\n")


def test_mistakes_at_the_start_are_explained(folders, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in (
            ([folders["shop"], "--port", taken.getsockname()[1]], "Cannot listen"),
            ([folders["shop"], folders["shop"]], "Rename one"),
            ([tmp_path, "--port", 0], "has no graftlm.json"),
            ([folders["shop"], "--api-key", ""], "empty"),
            ([], "at least one"),
        ):
            status, _, error = cli("serve", *words)
            assert (status, message in error) == (2, True)
