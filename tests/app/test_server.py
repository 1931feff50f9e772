"""Who may reach the app, and the workspace on the disk."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from apps import App, opened

from graftlm import GraftError
from graftlm.app import jobs, migration, processes, server
from graftlm.app.workspace import DATABASE, FORMAT_VERSION, Workspace

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_another_sites_page_is_refused(tmp_path):
    with opened(tmp_path / "workspace") as app:
        assert app.client.get("/api/state", headers={"Host": "other.example"}).status_code == 403
        assert app.client.post("/api/uploads", headers={"Origin": "http://other.example"}).status_code == 403
        assert "--" not in app.client.get("/", headers={"Host": "other.example"}).text
        assert "default-src 'self'" in app.client.get("/").headers["content-security-policy"]
        assert app.refused("models", folder="x" * 2**20)[0] == 413
        assert "is not a folder" in app.refused("models", folder=str(tmp_path / "absent"))[1]


def test_a_key_guards_all_but_the_page_itself(tmp_path):
    with (workspace := Workspace(tmp_path / "workspace")).opened():
        client = App(workspace, {}, key="secret").client
        assert client.get("/").status_code == client.get("/main.js").status_code == 200
        for path in ("state", "media/1", "downloads/0123456789abcdef"):
            assert client.get(f"/api/{path}", headers={"Authorization": "Bearer wrong"}).status_code == 401
        cookie = client.get("/api/state", headers={"Authorization": "Bearer secret"}).headers["set-cookie"]
        assert "HttpOnly" in cookie and "secret" not in cookie and client.get("/api/state").status_code == 200


def test_beyond_loopback_it_makes_up_a_key(cli, tmp_path, monkeypatch):
    keys, make_app = [], server.make_app
    monkeypatch.delenv("GRAFTLM_API_KEY", raising=False)
    monkeypatch.setattr(server, "is_loopback", lambda listening: False)
    monkeypatch.setattr(server, "make_app", lambda *args: keys.append(args[2]) or make_app(*args))
    monkeypatch.setattr(server.Processes, "start_worker", lambda processes: None)
    monkeypatch.setattr(server.WebServer, "run", lambda *args: None)
    status, _, said = cli("app", "--port", 0, "--workspace", tmp_path / "workspace")
    assert status == 0 and len(keys[0]) >= 24 and f"/#key={keys[0]} " in said
    assert "There is no file" in cli("app", tmp_path / "absent.csv", "--port", 0, "--workspace", tmp_path / "other")[2]


@pytest.mark.slow
def test_the_servers_process_imports_no_torch():
    code = "import sys, graftlm.app.server; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_folder_that_is_in_use_foreign_or_newer_is_refused(tmp_path):
    def refusal(folder):
        with pytest.raises(GraftError) as raised, Workspace(folder).opened():
            pass
        return str(raised.value)

    with Workspace(folder := tmp_path / "workspace").opened():
        assert "Another app has" in refusal(folder)
    assert "holds other files" in refusal(tmp_path)
    with closing(sqlite3.connect(folder / DATABASE)) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    assert "Upgrade graftlm" in refusal(folder)


def test_a_restart_goes_on_with_the_writing_and_reports_a_training_that_was_cut_off(judge, things, sheet, lm, tmp_path):
    with opened(tmp_path / "workspace", sheet, things) as app:
        app.post(f"{app.review}/write")
        app.worker.step()
        with app.workspace.writing() as database:
            job = jobs.add(database, "train", sheet=1, targets=["text"], inputs=["size"], strip_html=True)
    with opened((tmp_path / "workspace").rename(tmp_path / "moved"), sheet, things, lm=lm, steps=1) as app:
        state = app.state
        assert (len(state["sheets"]), len(state["models"]), app.counts) == (1, 1, {"look": 1, "pass": 4, "kept": 1})
        assert "was cut off" in state["jobs"]["train"]["error"]
        app.post(f"training/{job}/retry")
        assert app.state["jobs"]["train"]["status"] == "done"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_workspace_opens_whole(version, tmp_path):
    """Never change these folders. For a new format, run `python -m app.make_workspace` in `tests`."""
    fixture = FIXTURES / f"workspace-{version}"
    expected = json.loads((fixture / "expected.json").read_bytes())
    with opened(shutil.copytree(fixture / "workspace", tmp_path / "workspace")) as app:
        state = app.state
        for rows in zip(app.rows(), expected["rows"], strict=True):
            # An open text of format 1 is checked again, which words its problems anew.
            found, stored = (row | {"problems": [each["kind"] for each in row["problems"]]} for row in rows)
            assert found.items() >= stored.items()
        assert state["review"]["counts"].items() >= expected["review"].pop("counts").items()
        assert state["review"].items() >= expected["review"].items() and state["jobs"]["prepare"]["status"] == "done"
        assert app.download(unapproved=True)[0].decode() == expected["download"]
        assert app.send("GET", "media/1").headers["content-type"] == "image/jpeg"
        assert app.post(f"{app.review}/undo")["message"] == f"Undid {expected['review']['undo']}."
        app.write()
        assert "empty" not in app.counts


def test_a_migration_keeps_samples_rejections_and_a_comparison_and_is_all_or_nothing(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "workspace-1" / "workspace", tmp_path / "workspace")
    with closing(sqlite3.connect(folder / DATABASE)) as connection:
        connection.executescript("""
            UPDATE rows SET rejected = 1 WHERE number = 5;
            INSERT INTO samples (review, model, row, texts, is_right) SELECT 1, 1, id, texts, approved FROM rows
                WHERE number IN (3, 5);
            INSERT INTO models SELECT 2, 'Model 2', folder, NULL, 1, 1, about FROM models;
            INSERT INTO comparisons VALUES (2, 6, '{"texts": {"text": "a"}, "problems": []}', NULL);
        """)
        before = list(connection.iterdump())
        with monkeypatch.context() as patch, pytest.raises(GraftError):
            patch.setitem(migration.STEPS, 1, "SELECT cut off;")
            with Workspace(folder).opened():
                pass
        assert list(connection.iterdump()) == before
    with opened(folder) as app:
        [comparison] = app.state["comparisons"]
        assert (comparison["old"], comparison["new"], bool(comparison["rows"][0]["new"])) == (1, 2, True)
        assert app.state["review"]["trust"]["earlier"] == {"read": 2, "right": 1}
        assert app.workspace.get("rows", 5)["rejections"] == [app.row(5)["texts"]]
        with Workspace(tmp_path / "new").opened():
            schemas = [
                Workspace(each).all("SELECT name, sql FROM sqlite_master ORDER BY name")
                for each in (folder, tmp_path / "new")
            ]
        assert schemas[0] == schemas[1]


def test_the_children_are_ended_even_if_the_terminal_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "note", Mock(side_effect=BrokenPipeError))
    running = processes.Processes(Workspace(tmp_path), {})
    running.worker, running.trainer = Mock(), Mock()
    running.close()
    assert running.trainer.pipe.close.called and running.worker.process.terminate.called
    assert not running.trainer.send.called  # That would end the training for good.
