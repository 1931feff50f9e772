"""Keeps other sites' pages away from a site that has no secret.

A page can send a request to any address, and it can read the answer too if it points its own name at that address
(DNS rebinding). The first shows in the header Origin, and the second in Host. Starlette's TrustedHostMiddleware checks
only Host, and cannot allow every IP address.
"""

import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request

from graftlm.web.errors import HTTPError

READING = ("GET", "HEAD", "OPTIONS")


def check_origin(request: Request, hosts: Iterable[str]) -> None:
    """Refuses a request for a foreign name, or from a foreign page. `hosts` are more names, or "*" for all."""
    names, headers = {_name(host) for host in hosts} - {""}, request.headers
    host, origin, site = headers.get("host"), headers.get("origin"), headers.get("sec-fetch-site")
    if host is not None and not _is_own(_name(host), names, (request.scope.get("server") or [""])[0]):
        fix = "Open it by its IP address, or start it with --allow-host NAME."
        raise HTTPError(403, f"This server does not answer to the name {host[:200]!r}.", fix, "unknown_host")
    if origin is None:  # A link on another site may lead here.
        is_cross_site = request.method not in READING and site in ("cross-site", "same-site")
    else:  # A proxy may have changed Host, but only the browser sets Sec-Fetch-Site.
        is_same = site == "same-origin" or origin.partition("://")[2].lower() == (host or "/").lower()
        is_named = _name(origin) in names and not _is_local(_name(origin))
        is_cross_site = not (is_same or is_named)
    if is_cross_site:
        raise HTTPError(403, "Another site's page may not use this server.", code="cross_site")


def _is_own(name: str, names: set[str], reached_at: str) -> bool:
    machine = _name(socket.gethostname())
    if _is_local(name) or names & {name, "*"} or name in (machine, f"{machine}.local"):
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
