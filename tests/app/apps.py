"""The app with its worker and its training in the test's own thread, and as the real command."""

import io
import re
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager

import openpyxl
from starlette.testclient import TestClient

from graftlm.app.processes import Processes
from graftlm.app.server import begin, make_app
from graftlm.app.services import settings_for
from graftlm.app.trainer import run_job
from graftlm.app.worker import ModelWorker
from graftlm.app.workspace import Workspace

TOY = {"device": "cpu", "precision": "float32", "lr": 5e-3, "valid_share": 0, "summary_rows": 0}
NASTY = "<img src=x onerror=\"faults.push('run')\">'; DROP TABLE rows; --"
THINGS = {"red": "apple", "blue": "sky", "green": "grass"}


def thing(size, colour):
    return {"size": size, "colour": colour, "text": f"a {size} {colour} {THINGS[colour]}."}


def workbook(*rows):
    """Returns an xlsx file, in which each formula has the stored result 2."""
    book, draft, final = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(draft)
    with zipfile.ZipFile(draft) as old, zipfile.ZipFile(final, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>2</v>", old.read(name)))
    return final.getvalue()


class InThisThread(Processes):
    def start_worker(self):
        pass

    def start_training(self, job, services):
        run_job(self.workspace, job, self.settings | settings_for(services))


class App:
    """A browser tab's calls. `work()` lets the worker do all that is wanted."""

    def __init__(self, workspace, settings, key=None):
        self.workspace, self.tab, processes = workspace, "first", InThisThread(workspace, settings)
        self.worker = ModelWorker(workspace, settings, processes.services)
        self.client = TestClient(make_app(workspace, processes, key), "http://127.0.0.1")

    def send(self, method, path, **options):
        return self.client.request(method, f"/api/{path}", headers={"X-Tab": self.tab}, **options)

    def get(self, path, **query):
        response = self.send("GET", path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, path, **body):
        response = self.send("POST", path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refused(self, path, **body):
        response = self.send("POST", path, json=body)
        assert response.status_code >= 400, response.text
        return response.status_code, response.json()["error"]["message"]

    def work(self):
        while self.worker.step():
            pass
        return self.state

    def upload(self, files):
        """Returns the route that loads the files, which are given by name."""
        id = self.post("uploads")["id"]
        for name, content in files.items():
            assert self.send("PUT", f"uploads/{id}", params={"name": name}, content=content).status_code == 200
        return f"uploads/{id}/load"

    @property
    def state(self):
        return self.get("state")

    @property
    def review(self):
        return f"reviews/{self.state['review']['id']}"

    @property
    def counts(self):
        return {name: count for name, count in self.state["review"]["counts"].items() if count}

    def rows(self, **query):
        return self.get(f"{self.review}/rows", **query)["rows"]

    def row(self, number):
        return next(row for row in self.rows(search=f"#{number}") if row["number"] == number)

    def on_row(self, number, action, **body):
        row = self.row(number)
        return self.post(f"rows/{row['id']}/{action}", revision=row["revision"], **body)["row"]

    def edit(self, number, text, approve=False):
        return self.on_row(number, "edit", texts={"text": text}, approve=approve)

    def sweep(self):
        trust = self.state["review"]["trust"]
        return self.post(f"{self.review}/approve-passed", count=trust["approvable"], threshold=trust["threshold"])[
            "count"
        ]

    def set_rules(self, **rules):
        self.post(f"{self.review}/rules", rules={"text": rules}, seen=self.state["review"]["rules"])

    def correct(self, number, sheet=None, **cells):
        route = f"sheets/{sheet or self.state['sheet']}/rows"
        seen = self.get(route, start=number - 1)["rows"][0]["cells"]
        return self.post(f"{route}/{number}", cells=cells, seen={name: seen.get(name, "") for name in cells})

    def write(self, scope="empty"):
        self.post(f"{self.review}/write", scope=scope)
        self.work()

    def download(self, **options):
        made = self.post(f"{self.review}/download", **options)
        return self.send("GET", f"downloads/{made['id']}").content, made


@contextmanager
def opened(folder, data=None, model=None, key=None, **settings):
    with (workspace := Workspace(folder)).opened():
        begin(workspace, data, model and str(model), {})
        app = App(workspace, TOY | settings, key)
        app.work()
        yield app


@contextmanager
def command(*words):
    """Gives the process of `graftlm app`, whose `address` is the one that it printed."""
    with subprocess.Popen([sys.executable, "-m", "graftlm", "app", *map(str, words)], stderr=subprocess.PIPE) as server:
        try:
            server.address = next(
                found[0] for line in server.stderr if (found := re.search(r"http://\S+", line.decode()))
            )
            threading.Thread(
                target=lambda: [print(line.decode(), end="") for line in server.stderr], daemon=True
            ).start()
            yield server
        finally:
            server.terminate()
            server.wait()
