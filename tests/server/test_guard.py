"""The guard that the server, the app and the rating page share."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse
from starlette.testclient import TestClient

from graftlm.web.errors import HTTPError
from graftlm.web.guard import HEADERS, Guard
from graftlm.web.key import Key
from graftlm.web.origin import check_origin


def status(headers, method="POST", reached_at="127.0.0.1", hosts=("127.0.0.1", "proxy.example")):
    raw = [(key.encode(), value.encode()) for key, value in ({"host": "127.0.0.1:8000"} | headers).items()]
    try:
        check_origin(Request({"type": "http", "method": method, "headers": raw, "server": (reached_at, 8000)}), hosts)
    except HTTPError as error:
        return error.status
    return 200


def site(key=None, **options):
    """A client of a site that counts a body's bytes, fails at /fail, and answers an error with its code."""
    app = FastAPI()
    app.add_api_route("/fail", lambda: 1 / 0)

    @app.api_route("/", methods=["POST", "PUT"])
    async def count(request: Request):
        return len(await request.body())

    def answer(_, error):
        return PlainTextResponse(getattr(error, "code", "unexpected"), getattr(error, "status", 500))

    Guard(answer=answer, no_route_fix="", key=key, hosts=[], max_body_mb=10 / 2**20, **options).protect(app)
    return TestClient(app, "http://127.0.0.1")


def test_every_answer_has_the_headers_and_every_error_is_the_sites_own():
    client = site()
    answers = {
        "10": client.post("/", content=bytes(10)),
        "request_too_large": client.post("/", content=iter([bytes(6)] * 2)),
        "no_route": client.get("/absent"),
        "unexpected": client.get("/fail"),
        "cross_site": client.post("/", headers={"Origin": "http://other.example"}),
    }
    for text, answer in answers.items():
        assert (answer.text, {name: answer.headers[name] for name in HEADERS}) == (text, HEADERS)


def test_only_a_site_with_uploads_lets_a_large_body_through():
    assert site().put("/", content=bytes(11)).status_code == 413
    assert site(streams_uploads=True).put("/", content=bytes(11)).text == "11"
    assert site(streams_uploads=True).post("/", content=bytes(11)).status_code == 413


def test_an_upload_may_take_longer_than_other_bodies(monkeypatch):
    monkeypatch.setattr("graftlm.web.guard.BODY_SECONDS", 0.01)

    async def slowly():
        await asyncio.sleep(0.05)
        yield bytes(3)

    async def send(method):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(site(streams_uploads=True).app)) as client:
            return (await client.request(method, "http://127.0.0.1/", content=slowly())).text

    assert [asyncio.run(send(method)) for method in ("PUT", "POST")] == ["3", "too_slow"]


def test_a_cookie_counts_only_where_the_key_gives_one():
    giving, plain = (site(Key("secret", lambda _: False, gives_cookie=gives)) for gives in (True, False))
    for client in (giving, plain):
        assert client.post("/", headers={"Authorization": "Bearer secret"}).status_code == 200
    assert giving.cookies and not plain.cookies
    plain.cookies = giving.cookies
    assert [client.post("/").status_code for client in (giving, plain)] == [200, 401]


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "a.localhost", "[::1]:80", "10.1.2.3", "proxy.example"])
def test_a_name_that_no_other_site_can_own_is_answered(host):
    assert status({"host": host}) == status({"host": host, "origin": f"http://{host}"}) == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1.other.example", "[", "", "db"])
def test_another_name_is_refused(host):
    assert status({"host": host}, "GET") == status({"host": host, "origin": f"http://{host}"}) == 403
    assert status({"host": host}, hosts=["*"]) == 200


def test_a_neighbour_on_the_network_may_use_a_name_without_a_dot():
    assert [status({"host": host}, reached_at="10.1.2.3") for host in ("db:8000", "other.example")] == [200, 403]


@pytest.mark.parametrize("origin", ["http://other.example", "http://127.0.0.1:9000", "null", ""])
def test_another_page_is_refused(origin):
    assert status({"origin": origin}) == status({"origin": origin}, "GET", hosts=["*"]) == 403


def test_a_link_and_a_proxy_still_work():
    assert [status({"sec-fetch-site": "cross-site"}, method) for method in ("GET", "DELETE")] == [200, 403]
    assert status({"origin": "https://proxy.example"}) == 200
    assert status({"origin": "https://unlisted.example", "sec-fetch-site": "same-origin"}) == 200
