"""The key that a site asks for, and the ways in which a request may show it."""

import base64
import hashlib
import hmac
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import Request

from graftlm.core.errors import SettingError
from graftlm.web.errors import HTTPError


def chosen_key(given: str | None) -> str | None:
    key = os.environ.get("GRAFTLM_API_KEY") if given is None else given
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        fault = "The API key is empty, or has spaces or characters beyond ASCII."
        raise SettingError(fault, "Choose another, or none.")
    return key


@dataclass(frozen=True)
class Key:
    """A request sends it as a bearer token."""

    secret: str
    is_public: Callable[[str], bool]  # Whether a path needs no key.
    browsed: Collection[str] = ()  # A browser sends no bearer token, so these paths also take the key as a password.
    gives_cookie: bool = False  # A page's pictures and downloads can send no header, so they show a cookie.

    def check(self, request: Request) -> dict[str, str]:
        """Raises unless the request may go on. It returns the headers to add to the answer."""
        path, token = request.scope["path"], hashlib.sha256(f"graftlm app {self.secret}".encode()).hexdigest()
        cookie = f"graftlm_{token[:8]}"  # Cookies ignore the port, so two sites on one machine need two names.
        has_cookie = self.gives_cookie and hmac.compare_digest(request.cookies.get(cookie, "").encode(), token.encode())
        if has_cookie or self.is_public(path):
            return {}
        scheme, _, value = request.headers.get("authorization", "").partition(" ")
        shown = value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic" and path in self.browsed:
            with suppress(ValueError):
                shown = base64.b64decode(value).partition(b":")[2]
        if not hmac.compare_digest(shown, self.secret.encode()):
            challenge = 'Basic realm="The API key is the password"' if path in self.browsed else "Bearer"
            fix = "Send this server's API key, as the header Authorization: Bearer KEY."
            headers = {"WWW-Authenticate": challenge}
            raise HTTPError(401, "The key is missing or wrong.", fix, "invalid_api_key", headers)
        return {"Set-Cookie": f"{cookie}={token}; Path=/; HttpOnly; SameSite=Strict"} if self.gives_cookie else {}
