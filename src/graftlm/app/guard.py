"""The middleware that asks for the key, limits the size of requests, and turns every error into advice."""

import hashlib
import hmac
import sqlite3

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftlm.app.jobs import explain
from graftlm.app.workspace import AppError
from graftlm.core.errors import GraftError

MAX_BODY_BYTES = 2**20  # Uploads have limits of their own.
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def error_response(error: Exception) -> Response:
    if isinstance(error, sqlite3.DatabaseError):
        error = AppError(500, f"The workspace cannot be read ({error}). Check its disk, and start the app again.")
    status = getattr(error, "status", 422) if isinstance(error, GraftError) else 500
    return JSONResponse({"error": {"message": explain(error), **getattr(error, "details", {})}}, status)


class Guard:
    """The page sends the key once, and gets a cookie. Pictures and downloads could not send a header."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key
        self.token = hashlib.sha256(f"graftlm app {key}".encode()).hexdigest()
        self.cookie = f"graftlm_{self.token[:8]}"  # Cookies ignore the port, so two apps need two names.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, size, has_begun = Request(scope), 0, False
        is_upload, needs_cookie = request.method == "PUT", False

        async def receive_limited() -> Message:
            nonlocal size
            size += len((message := await receive()).get("body", b""))
            if size > MAX_BODY_BYTES and not is_upload:
                raise _too_long()
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun, headers = True, MutableHeaders(scope=message)
                headers.update(HEADERS)
                if needs_cookie:
                    headers.append("Set-Cookie", f"{self.cookie}={self.token}; Path=/; HttpOnly; SameSite=Strict")
            await send(message)

        try:
            needs_cookie = scope["path"].startswith("/api/") and self._check_key(request)
            if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES and not is_upload:
                raise _too_long()
            await self.app(scope, receive_limited, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not has_begun:
                await error_response(error)(scope, receive, send_with_headers)

    def _check_key(self, request: Request) -> bool:
        """Returns whether the request had the key itself, and not the cookie."""
        if not self.key or hmac.compare_digest(request.cookies.get(self.cookie, "").encode(), self.token.encode()):
            return False
        if not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {self.key}".encode()):
            raise AppError(401, "This app needs its key. The terminal in which it was started says where that is.")
        return True


def _too_long() -> AppError:
    return AppError(413, f"That is over {MAX_BODY_BYTES // 2**20} MB, the limit for a request. Shorten it.")
