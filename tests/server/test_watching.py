"""Models come and go while the server runs."""

import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import ENDLESS, SHOP, generate, metric, paused, refusal, serving, wait_until
from support import slow_except

import graftlm
from graftlm.server import watcher


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 0.05)


def versions(client):
    return {model["id"]: model["version"] for model in client.get("/v1/models").json()["data"]}


@pytest.mark.parametrize("aside", slow_except([True, False], True))
def test_a_model_is_added_replaced_and_removed_and_no_request_fails(folders, tmp_path, monkeypatch, aside):
    monkeypatch.setattr(watcher.Watcher, "_may_load_aside", lambda *_: aside)
    (root := tmp_path / "models").mkdir()
    model, done, texts = graftlm.load(folders["colours"]), threading.Event(), []
    with serving(root, watch=True) as client, ThreadPoolExecutor(1) as pool:
        assert refusal(client.post("/v1/generate", json={})) == (404, "The server has no model now.")
        assert client.get("/openapi.json").is_success
        model.save(root / "a")
        wait_until(lambda: "a" in versions(client))

        def ask():
            while not done.is_set():
                texts.append(generate(client, "a", {"colour": "red"})["text"])

        asking, first = pool.submit(ask), versions(client)["a"]
        try:
            model.save(root / "a", overwrite=True)
            shutil.copytree(folders["signs"], root / "b")
            wait_until(lambda: versions(client)["a"] != first and "b" in versions(client))
            assert '"b"' in client.get("/openapi.json").text
            gone = weakref.ref(client.state.models["b"].model.lm)
            shutil.rmtree(root / "b")
            wait_until(lambda: list(versions(client)) == ["a"] and gone() is None)
        finally:
            done.set()
        asking.result()
    assert set(texts) == {"apple"}


def test_a_running_request_ends_on_the_model_that_it_began_with(folders, tmp_path):
    shutil.copytree(folders["shop"], folder := tmp_path / "shop")
    with serving(folder, watch=True) as client, ThreadPoolExecutor(1) as pool:
        with paused(client):
            answer = pool.submit(generate, client, "shop", SHOP, **ENDLESS)
            wait_until(lambda: metric(client, "waiting"))
            shutil.rmtree(folder)
            wait_until(lambda: not versions(client))
        assert answer.result()["finish_reason"] == "length"


def test_a_damaged_folder_leaves_the_earlier_model(folders, tmp_path, capsys):
    shutil.copytree(folders["colours"], folder := tmp_path / "colours")
    said = []
    with serving(folder, watch=True) as client:
        (folder / "graftlm.json").write_text("{")
        wait_until(lambda: said.append(capsys.readouterr().err) or "The earlier model stays" in "".join(said))
        assert generate(client, "colours", {"colour": "red"})["text"] == "apple"
