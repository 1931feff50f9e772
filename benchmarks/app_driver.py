"""Drives the real `graftlm app`, through the routes that its page calls and in Chromium."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from corpora import Rows

# It does something in the page, and gives the milliseconds until the frame that shows the outcome has been painted.
TIMED = """async ([action, outcome, fromStart]) => {
  const start = fromStart ? 0 : performance.now();
  action();
  while (!outcome()) await new Promise(requestAnimationFrame);
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - start;
}"""


class App:
    def __init__(self, address: str) -> None:
        self.address, self.client = address, httpx.Client(base_url=f"{address}/api", trust_env=False, timeout=600)

    def post(self, path: str, **body: Any) -> Any:
        return self.client.post(path, json=body).raise_for_status().json()

    def until(self, condition: Callable[[Any], Any]) -> Any:
        while not condition(state := self.client.get("state").json()):
            assert not any(job and job["error"] for job in state["jobs"].values()), state["jobs"]
            time.sleep(1)
        return state

    def ready(self) -> str:
        """Waits for the model, and returns the review's route."""
        state = self.until(lambda state: state["review"] and state["jobs"]["prepare"]["status"] == "done")
        return f"reviews/{state['review']['id']}"

    def load(self, file: Path) -> int:
        upload = f"uploads/{self.post('uploads')['id']}"
        self.client.put(upload, params={"name": file.name}, content=file.read_bytes()).raise_for_status()
        return self.post(f"{upload}/load")["sheet"]

    def rows(self) -> Rows:
        review, rows = self.ready(), []
        while page := self.client.get(
            f"{review}/rows", params={"seen": ",".join(str(row["id"]) for row in rows)}
        ).json()["rows"]:
            rows += page
        return sorted(rows, key=lambda row: row["number"])

    def write(self) -> Rows:
        self.post(f"{self.ready()}/write", scope="unapproved")
        self.until(lambda state: not state["review"]["counts"]["waiting"] + state["review"]["counts"]["checking"])
        return self.rows()


@contextmanager
def running(workspace: Path, *words: Any) -> Iterator[App]:
    command = [sys.executable, "-m", "graftlm", "app", "--port", "0", "--workspace", workspace, *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield App(next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line))))
        finally:
            server.terminate()


def timed(page: Any, action: str, outcome: str, from_start: bool = False) -> float:
    return page.evaluate(f"({TIMED})([() => {{ {action} }}, () => {outcome}, {json.dumps(from_start)}])")


def button(label: str) -> str:
    return f"[...document.querySelectorAll('button')].find((button) => button.textContent.startsWith('{label}'))"
