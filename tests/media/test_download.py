import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from media_samples import image_bytes, noise

from graftlm.core.cells import Origin, digest_of
from graftlm.media import files
from graftlm.media.cache import has_entry
from graftlm.media.pictures import parse_pictures

PICTURE = image_bytes(noise())
ALLOWED = Origin(download=True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/silent":
            self.rfile.read(1)  # This waits until the client hangs up.
            return
        body = b"<html>" if self.path == "/page" else PICTURE
        self.send_response({"/gone": 404, "/moved": 302}.get(self.path, 200))
        self.send_header("Location", "/a.png")
        if self.path != "/unsized":
            self.send_header("Content-Length", str(len(body) + (self.path == "/short")))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_urls_need_the_flag(server):
    with pytest.raises(ValueError, match="--download"):
        parse_pictures(f"{server.url}/a.png", Origin())
    assert not server.asked


def test_a_url_is_fetched_once(server):
    for _ in range(2):
        value = parse_pictures(f"{server.url}/a é.png?w=1;h=2|{server.url}/moved", ALLOWED)
        assert [item.load().size for item in value.items] == [(40, 24)] * 2
    assert server.asked == ["/a%20%C3%A9.png?w=1;h=2", "/moved", "/a.png"]
    assert has_entry("downloads", digest_of(f"{server.url}/moved".encode()))


@pytest.mark.parametrize(
    ("path", "message"), [("/gone", "404"), ("/page", "not an image"), ("/short", "closed"), ("/silent", "timed out")]
)
def test_failures_are_named_and_not_cached(server, monkeypatch, path, message):
    if path == "/silent":
        monkeypatch.setattr(files, "SILENCE_SECONDS", 0.05)
    with pytest.raises(ValueError, match=message):
        parse_pictures(server.url + path, ALLOWED)
    assert not has_entry("downloads", digest_of(f"{server.url}{path}".encode()))


@pytest.mark.parametrize("path", ["/a.png", "/unsized"])
def test_size_limit(server, monkeypatch, path):
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="larger than"):
        parse_pictures(server.url + path, ALLOWED)
