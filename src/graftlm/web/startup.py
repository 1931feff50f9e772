"""Opens a site's socket, and runs the site on it until Ctrl-C or SIGTERM."""

import asyncio
import contextvars
import ipaddress
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from graftlm.core.errors import ResourceError
from graftlm.core.messages import note

HEADER_SECONDS = 10
LAST_SECONDS = 5  # Once a site has to stop, this long is left for the answers that are on their way.


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Returns a listening socket and its address. Port 0 takes a free one."""
    try:
        listening = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, UnicodeError, TypeError) as error:
        fault = f"Cannot listen on {host}, port {port}: {error}."
        raise ResourceError(fault, "Choose another --host or --port.") from None
    # Connections inherit this. Without it, each small piece of an answer waits for the last one's receipt.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening, f"http://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}"


def is_loopback(listening: socket.socket) -> bool:
    return ipaddress.ip_address(listening.getsockname()[0]).is_loopback


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, grace_seconds: float = 0) -> None:
        config = uvicorn.Config(
            app,
            http=DeadlineProtocol,
            ws="none",
            lifespan="off",
            log_config=None,  # uvicorn then leaves the caller's logging alone.
            access_log=False,
            timeout_graceful_shutdown=round(grace_seconds) + LAST_SECONDS,
        )
        super().__init__(config)

    def run_until_stopped(self, listening: socket.socket, announcement: str) -> None:
        """From the `announcement` on, Ctrl-C and SIGTERM shut the site down. Only the main thread may see to that."""
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self.handle_exit) for number in signals}
        try:
            note(announcement)
            # uvicorn gets a thread of its own, since the caller's may already run an event loop, as in a notebook.
            with listening, ThreadPoolExecutor(1, "graftlm-server") as thread:
                run = thread.submit(contextvars.copy_context().run, self.run, [listening])  # It carries `quiet`.
                while not wait([run], timeout=0.2).done:  # On Windows, no signal interrupts a wait without a timeout.
                    pass
                run.result()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class DeadlineProtocol(H11Protocol):
    """Closes a connection that has had no whole request for a while. Any byte would stop uvicorn's own timer.

    uvicorn takes a protocol class, but does not document the one that this extends. pyproject.toml bounds its version.
    """

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait_for_headers()

    def on_response_complete(self) -> None:
        self._wait_for_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        super().connection_lost(exc)

    def _wait_for_headers(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = self.loop.call_later(HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
