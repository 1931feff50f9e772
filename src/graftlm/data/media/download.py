"""Fetches the files that cells name by URL."""

import http.client
import string
import time
import urllib.error
import urllib.parse
import urllib.request

from graftlm.core.console import shorten
from graftlm.core.errors import first_line

SILENCE_SECONDS = 30
TOTAL_SECONDS = 300
MAX_BYTES = 200 * 2**20


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def fetch(url: str) -> bytes:
    try:
        request = urllib.request.Request(urllib.parse.quote(url, safe=string.punctuation))
        request.add_header("User-Agent", "graftlm")
        with _opener().open(request, timeout=SILENCE_SECONDS) as response:
            return _read(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise ValueError(
            f"cannot download {shorten(url, 200)}: {first_line(error)}. "
            "Check the address, or save the file and give its path"
        ) from error


def _opener() -> urllib.request.OpenerDirector:
    """Unlike urllib's default opener, it does not follow a redirect to FTP."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.UnknownHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPRedirectHandler(),
        urllib.request.HTTPErrorProcessor(),
    ):
        opener.add_handler(handler)
    return opener


def _read(response: http.client.HTTPResponse) -> bytes:
    deadline = time.monotonic() + TOTAL_SECONDS
    promised = response.length or 0
    data = bytearray()
    while chunk := response.read1(2**16):
        data += chunk
        if max(promised, len(data)) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MB")
        if time.monotonic() > deadline:
            raise ValueError(f"it takes longer than {TOTAL_SECONDS} seconds")
    if len(data) < promised:
        raise ValueError(f"the server stopped after {len(data)} of {promised} bytes")
    return bytes(data)
