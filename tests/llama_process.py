"""Starts llama.cpp's server on loopback, for tests and benchmarks."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


@contextmanager
def started(words, log, cwd=None):
    """Runs the server's command on a free port, and gives a client once the model has loaded."""
    words = [*words, "--host", "127.0.0.1", "--port", port := free_port()]
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, words)), cwd=cwd, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3000, trust_env=False) as client,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text(errors="replace")[-2000:]
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.02)
            yield client
        finally:
            process.kill()
