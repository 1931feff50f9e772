"""A mock of an OpenAI-compatible API on loopback. A reply is a status, a body and headers."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SOON = {"Retry-After": "0.001"}


def answer(content, finish="stop", tokens=None, usage=None, **message):
    choice = {"finish_reason": finish, "message": {"content": content, **message}}
    return 200, {"choices": [choice | {"logprobs": tokens and {"content": tokens}}], "usage": usage}, {}


def last_said(request):
    return request["messages"][-1]["content"]


def echoing(request):
    return answer(f"About {last_said(request)}.")


HALF = json.dumps(answer("Half of a text")[1]).encode()[:-30]
STALL = object()  # This reply is never sent.
LIMITED, CUT = (429, {}, SOON), answer("Half of a", "length")
BROKEN, TRUNCATED = (200, HALF, {"Content-Length": str(len(HALF) + 30)}), (200, HALF, {})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.asked.append(request)
            server.heard.append(self.headers)
            reply = server.first.pop(0) if server.first else None
        if (reply := reply or server.reply(request)) is STALL:
            server.closing.wait()
            return
        status, body, headers = reply
        with suppress(OSError):  # The client may have given up.
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def chat_server(reply=echoing):
    """Gives a server at `url`, which keeps the requests in `asked` and their headers in `heard`.

    It uses up the replies in the list `first`, and then calls `reply` with each request, as it does for a None there.
    """
    with Server(("127.0.0.1", 0), Handler) as server:
        server.asked, server.heard, server.first, server.reply = [], [], [], reply
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
