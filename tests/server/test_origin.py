import asyncio

import pytest
from starlette.responses import Response

from graftlm.web.origin import OriginMiddleware


def status(headers, method="POST", reached_at="127.0.0.1", hosts=("127.0.0.1", "proxy.example")):
    sent = []

    async def send(message):
        sent.append(message)

    raw = [(key.encode(), value.encode()) for key, value in ({"host": "127.0.0.1:8000"} | headers).items()]
    scope = {"type": "http", "method": method, "headers": raw, "server": (reached_at, 8000)}
    asyncio.run(OriginMiddleware(Response(), hosts)(scope, None, send))
    return sent[0]["status"]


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
