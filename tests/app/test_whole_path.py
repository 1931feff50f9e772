"""From a sheet to its download, with the real command and its processes, in both browsers."""

import re
import sys
import zipfile

import httpx
import psutil
import pytest
from apps import NASTY, THINGS, TOY, command, thing
from media_samples import image_bytes, noise
from support import read_csv, write_csv

pytestmark = pytest.mark.slow
KNOWN, NEW = 24, 8
ROW = ".row.current"


@pytest.fixture
def words(lm, tiny_encoder, agreeing_judge, tmp_path):
    """The command's arguments. Its training never ends by itself."""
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
    page.see("What should be written?")
    page.click("train a model")
    page.see(f"{NEW} rows have no text yet")
    page.see("Training will take")
    return rows


def begin_training(page):
    page.fill("Stop it after", "0")
    page.click("Train a model")
    page.see("from 1 up")
    page.fill("Stop it after", "60")
    page.click("Train a model")
    page.until(lambda: page.run("() => document.querySelectorAll('.samples li').length") >= 3, "A third sample")


def go_on_training(page):
    page.click("Try again from where it was")
    page.see("Training: step")
    assert int(re.search(r"step ([\d,]+)", page.text())[1].replace(",", "")) >= 120
    page.click("Stop and keep the best")
    page.see("The best so far is saved as Model 1")
    page.click("Write and review")


def review_by_keyboard(page):
    page.click(f"Write {NEW} texts")
    page.click(f"Approve all {NEW} that pass")
    page.see(f"{NEW} approved")
    page.press("u")
    page.see(f"Undid approving {NEW} rows")
    page.until(lambda: page.run("() => document.activeElement.closest('.row')?.id"), "The focus")
    page.see("Row 25 Passed", ROW)
    page.until(lambda: page.run(f"() => document.querySelector('{ROW} img').naturalWidth") == 16, "The picture")
    page.press("A")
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
    page.click("Read a random sample")
    page.see("could this text be used")
    page.press("y")
    page.see("You found 1 of 1 random text right")
    page.click("Back to the list")
    page.go("train")
    page.click("Learn from my review")
    page.see("that neither has seen")
    assert "Row 25" not in page.text() and page.run("() => document.querySelectorAll('.compared .text').length") >= 8
    page.assert_sound()
    page.click("Keep the new model")
    page.click("Write and review")
    page.see("with Model 2")


def test_the_whole_path(page, words, tmp_path):
    with command("--port", 0, *words) as server:
        page.goto(server.address)
        rows = bring_data(page, tmp_path)
        page.assert_sound()
        begin_training(page)
        kill(page, server)
    with command("--port", server.address.rpartition(":")[2], *words) as server:
        page.see("The app was closed during training")
        go_on_training(page)
        review_by_keyboard(page)
        survive_faults(page, server)
        learn(page)
        page.fill("Search", "#25")
        page.see("1 row", "#found")
        page.click("Edit", ROW)
        page.fill("text", "typed while the app was down", ROW)
        kill(page, server)
        page.click("Save and approve")
        page.see("What you typed is still here", ROW)
    with command("--port", server.address.rpartition(":")[2], *words) as server:
        page.click("Save and approve")
        page.see("Row 25 is saved")
        page.go("download")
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


def kill(page, server):
    children = psutil.Process(server.pid).children()
    server.kill()
    page.until(lambda: not any(map(is_running, children)), "The end of the server's children")


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
