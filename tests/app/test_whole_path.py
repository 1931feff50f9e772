"""From a sheet to its download, with the real command and its processes, in both browsers."""

import sys
import zipfile

import httpx
import psutil
import pytest
import torch
from apps import NASTY, THINGS, TOY, command, thing
from browsers import ChromiumTab, firefox
from media_samples import image_bytes, noise
from support import read_csv, write_csv
from transformers import AutoModelForSequenceClassification, AutoTokenizer

pytestmark = pytest.mark.slow
KNOWN, NEW = 24, 8
ROW = ".row.current"


@pytest.fixture(params=["chromium", "firefox"])
def page(request, tmp_path):
    """Chromium's window is a phone's, and Firefox's a desktop's."""
    (downloads := tmp_path / "downloads").mkdir()
    if request.param == "chromium":
        yield ChromiumTab(request.getfixturevalue("tab"), downloads)
    else:
        with firefox(tmp_path / "profile", downloads) as tab:
            yield tab


@pytest.fixture
def words(lm, tiny_encoder, tmp_path, monkeypatch):
    """The command's arguments. Its training never ends by itself, and its entailment model agrees with everything."""
    classes = {0: "entailment", 1: "contradiction"}
    judge = AutoModelForSequenceClassification.from_pretrained(tiny_encoder("bert"), id2label=classes)
    judge.classifier.bias.data = torch.tensor([20.0, 0.0])
    judge.save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(tiny_encoder("bert")).save_pretrained(tmp_path / "judge")
    monkeypatch.setenv("GRAFTLM_CHECKER", str(tmp_path / "judge"))
    settings = TOY | {"lm": lm, "kinds.image.model": tiny_encoder("dinov2"), "decoding.beams": 2, "null_share": 0}
    settings |= {"steps": 100_000, "warmup": 0, "validate_every": 40}
    return ["--workspace", tmp_path / "workspace", *(f"--set={key}={value}" for key, value in settings.items())]


def bring_data(page, folder):
    pairs = [(size, colour) for size in ("small", "large") for colour in THINGS] * 6
    rows = [{"photo": f"{n}.png", NASTY: "north"} | thing(*pair) for n, pair in enumerate(pairs[: KNOWN + NEW])]
    rows[KNOWN:] = [row | {"text": ""} for row in rows[KNOWN:]]
    with zipfile.ZipFile(folder / "pictures.zip", "w") as archive:
        for number in range(len(rows)):
            archive.writestr(f"pictures/{number}.png", image_bytes(noise(number, (16, 16))))
    page.upload("Choose a sheet", folder / "pictures.zip")
    page.click("Load the sheet")
    page.see("There is no sheet among these files")
    page.upload("Choose a sheet", write_csv(folder / "things.csv", rows))
    page.click("Load the sheet")
    page.see(NASTY, ".sheet")
    page.see(f"{NEW} rows have no text yet")
    page.see("Training will take")
    return rows


def train(page):
    page.click("Train a model")
    page.until(lambda: page.run("() => document.querySelectorAll('.samples li').length") >= 3, "A third sample")
    page.click("Stop and keep the best")
    page.see("The best so far is saved as Model 1")
    page.click("Write and review")


def review_by_keyboard(page):
    page.click(f"Write {NEW} texts")
    page.click(f"Approve all {NEW} that pass")
    page.see(f"{NEW} approved")
    page.press("u")
    page.see(f"Undid approving {NEW} rows")
    page.see("Row 25 Passed", ROW)
    page.until(lambda: page.run(f"() => document.querySelector('{ROW} img').naturalWidth") == 16, "The picture")
    page.press("a")
    page.see("Row 26", ROW)
    for key, number in (("j", 27), ("k", 26)):
        page.press(key)
        page.see(f"Row {number}", ROW)
    page.press("c")
    page.find("button", "Use candidate 1")
    page.press("1")
    page.see("Edited by you", ROW)
    page.press("e")
    page.fill("text", "a small blue sky, 42 of them.", ROW)
    page.click("Save and approve")
    page.see("Row 27", ROW)
    page.see("42", ".row.approved .text mark")


def survive_faults(page, server):
    page.press("e")
    page.fill("text", NASTY, ROW)
    page.assert_sound()
    page.reload()
    page.find("textarea", "text")
    with httpx.Client(base_url=f"{server.address}/api", trust_env=False, timeout=60) as other_tab:
        [row] = other_tab.get("reviews/1/rows", params={"search": "#27"}).json()["rows"]
        edit = {"revision": row["revision"], "texts": {"text": "from the other tab"}}
        assert other_tab.post(f"rows/{row['id']}/edit", json=edit).status_code == 200
    page.see("from the other tab", ".row .warning")
    if sys.platform == "linux":  # The server can then write to no file, as on a full disk.
        process = psutil.Process(server.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
        page.click("Replace it with mine")
        page.see("Free some space", ".row .error")
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    page.click("Replace it with mine")
    page.see(NASTY, ROW)
    page.click("Approve", ROW)
    page.see("3 approved")


def learn(page):
    page.click("See how far you can trust")
    page.click("Read a random sample")
    page.see("could this text be used")
    page.press("y")
    page.see("You found 1 of 1 passed text right. So 21% to 100%")
    page.click("Learn from my review")
    page.see("Which model do you keep?")
    page.until(lambda: "Being written" not in page.text(), "The end of the comparison")
    assert "Row 25" not in page.text() and page.run("() => document.querySelectorAll('.compared .text').length") >= 8
    page.assert_sound()
    page.click("Keep the new model")
    page.click("Review", ".notice")
    page.see("with Model 2")


def test_the_whole_path(page, words, tmp_path):
    with command("--port", 0, *words) as server:
        page.goto(server.address)
        rows = bring_data(page, tmp_path)
        page.assert_sound()
        train(page)
        review_by_keyboard(page)
        survive_faults(page, server)
        learn(page)
        page.fill("Search", "#25")
        page.see("1 row", "#found")
        page.click("Edit", ROW)
        page.fill("text", "typed while the app was down", ROW)
        children = psutil.Process(server.pid).children()
        server.kill()
        page.click("Save and approve")
        page.see("What you typed is still here", ROW)
        page.until(lambda: not any(map(is_running, children)), "The end of the server's children")
    with command("--port", server.address.rpartition(":")[2], *words) as server:
        page.click("Save and approve")
        page.see("Row 25 is saved")
        page.run("() => { location.hash = 'download' }")
        page.click("Download the sheet")
        file = tmp_path / "downloads" / "things.csv"
        page.until(
            lambda: "Look in your downloads" in page.text() and file.exists() and len(read_csv(file)) == len(rows),
            "The download",
        )
        page.assert_sound()
    assert server.returncode == 0
    after, texts = read_csv(file), ["typed while the app was down", "a small blue sky, 42 of them.", NASTY]
    assert [row["text"] for row in after[KNOWN : KNOWN + 3]] == texts and after[:KNOWN] == rows[:KNOWN]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
