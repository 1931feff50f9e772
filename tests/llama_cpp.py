"""llama.cpp's own server and Ollama on loopback, for tests and benchmarks."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
from llama_process import free_port, started

PROGRAM = shutil.which("llama-server")


def llama_server(folder, *flags):
    """Gives a client of the server for an exported folder."""
    words = [PROGRAM, "-m", "model.gguf", "--offline", "--no-warmup", "-np", 1, "-t", 1, "--cache-ram", 0, *flags]
    words += ["-fit", "off"]
    for flag, name in (("--mmproj", "mmproj.gguf"), ("--grammar-file", "grammar.gbnf")):
        words += [flag, name] * (folder / name).exists()
    return started(words, folder.with_suffix(".log"), folder)


@contextmanager
def ollama(folder):
    """Gives a client of a new Ollama on loopback, which has the folder as the model `exported`."""
    address = f"http://127.0.0.1:{free_port()}"
    env = os.environ | {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(folder.parent)}
    with (
        subprocess.Popen(["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=address, timeout=300, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    client.get("/")
                    break
                time.sleep(0.1)
            subprocess.run(["ollama", "create", "exported"], cwd=folder, env=env, check=True, capture_output=True)
            yield client
        finally:
            server.terminate()


def lines_of(row, columns):
    return "\n".join(f"{name}: {row[name]}" for name in columns if row.get(name))


def chat(client, content, **settings):
    """Gives the choice and the usage for one message."""
    body = {"messages": [{"role": "user", "content": content}], "cache_prompt": False} | settings
    answer = client.post("/v1/chat/completions", json=body)
    assert answer.is_success, answer.text
    return answer.json()["choices"][0], answer.json()["usage"]
