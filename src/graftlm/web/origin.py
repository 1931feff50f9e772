"""Keeps other sites' pages away from a server that has no key.

A page can send a request to any address, and it can read the answer too if it points its own name at that address
(DNS rebinding). The first shows in the header Origin, and the second in Host. Starlette's TrustedHostMiddleware checks
only Host, and cannot allow every IP address.
"""

import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from graftlm.server.responses import APIError

READING = ("GET", "HEAD", "OPTIONS")


class OriginMiddleware:
    """Answers 403 to a request for a foreign name, or from a foreign page. `hosts` are more names, or "*" for all."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str] = ()) -> None:
        self.app, self.hosts = app, {_name(host) for host in hosts} - {""}
        self.machine = _name(socket.gethostname())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (error := self._refusal(scope)):
            return await error.response()(scope, receive, send)
        await self.app(scope, receive, send)

    def _refusal(self, scope: Scope) -> APIError | None:
        headers = Headers(scope=scope)
        host, origin, site = headers.get("host"), headers.get("origin"), headers.get("sec-fetch-site")
        if host is not None and not self._is_own(_name(host), (scope.get("server") or [""])[0]):
            advice = "Open it by its IP address, or start it with --allow-host NAME."
            return APIError(403, "unknown_host", f"This server does not answer to the name {host[:200]!r}. {advice}")
        if origin is None:  # A link on another site may lead here.
            foreign = scope.get("method") not in READING and site in ("cross-site", "same-site")
        else:  # A proxy may have changed Host, but only the browser sets Sec-Fetch-Site.
            same = site == "same-origin" or origin.partition("://")[2].lower() == (host or "/").lower()
            named = _name(origin) in self.hosts and not _is_local(_name(origin))
            foreign = not (same or named)
        return APIError(403, "cross_site", "Another site's page may not use this server.") if foreign else None

    def _is_own(self, name: str, reached_at: str) -> bool:
        if _is_local(name) or self.hosts & {name, "*"} or name in (self.machine, f"{self.machine}.local"):
            return True
        # No public site has a name without a dot, but containers and machines on one network call each other so.
        address = _address(reached_at)
        return bool(name) and "." not in name and not (address and address.is_loopback)


def _is_local(name: str) -> bool:
    """Whether no other site can own the name."""
    return name == "localhost" or name.endswith(".localhost") or _address(name) is not None


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _name(place: str) -> str:
    """Returns the name in a Host or an Origin, without its port. It is empty if there is none."""
    try:
        return (urlsplit(place if "://" in place else f"//{place}").hostname or "").rstrip(".")
    except ValueError:
        return ""
