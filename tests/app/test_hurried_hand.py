"""From an instruction to a review in both browsers, and what a hurried hand must not be able to do there."""

import time

import pytest
from apps import NASTY, command
from browsers import READING_SECONDS
from chat_server import chat_server
from shops import shop_rows
from support import write_csv

pytestmark = pytest.mark.slow
SAID, KEY, ROW = "Do come and eat here!", "sk-not-a-real-key", ".row.current"
HELD = """(key) => document.activeElement.dispatchEvent(
  new KeyboardEvent("keydown", { key, repeat: true, bubbles: true }))"""


def count(page, selector):
    return page.run("(selector) => document.querySelectorAll(selector).length", selector)


def has_focus(page):
    return page.run("() => document.activeElement !== document.body")


def instruct(page, rows, folder):
    page.upload("Choose a sheet", write_csv(folder / "places.csv", rows))
    page.click("Load the sheet")
    page.see("From 3 columns")
    page.fill("Instruction", "Invite guests.")
    page.click("Try it on five rows")
    page.until(lambda: count(page, ".row.pass") == 5, "Five texts")
    page.click("Edit", ROW)
    page.fill("description", "Come along.", ROW)
    page.press("Control+Enter")
    page.see("is shown 1 correction of yours")
    page.fill("Instruction", "Be brief.")
    page.click("Try again")
    page.until(lambda: count(page, ".row.pass") == 5, "Five new texts")
    page.assert_sound()
    page.click("Write the other 24 texts")
    page.see("30 of 30 texts written, and 1 approved")


def hurry(page):
    page.click("Passed")
    page.see("29 rows", "#found")
    time.sleep(READING_SECONDS)
    page.double_click("Approve", ROW)
    page.see("and 2 approved")
    time.sleep(READING_SECONDS)
    page.run(HELD, "a")
    page.press("a"), page.press_at_once("a")
    page.see("and 3 approved")
    page.click("Read a random sample")
    page.see("could this text be used")
    time.sleep(READING_SECONDS)
    page.double_click("Yes, it is right", "article")
    page.see("You found 1 of 1")
    time.sleep(READING_SECONDS)
    page.run(HELD, "y")
    page.press("n"), page.press_at_once("y")
    page.see("You found 1 of 2")
    page.click("Back to the list")
    page.see("and 4 approved")
    assert has_focus(page) and "You found 1 of 2" in page.text()


def mend(page):
    page.click("All", ".tabs")
    page.see("You marked this text as wrong", ROW)
    page.click("Edit", ROW)
    page.fill("description", "Do come. It has 77 seats.", ROW)
    page.click("Approved", ".tabs")
    page.see("is not saved yet")
    page.click("Show the edit")
    page.press("j"), page.find("textarea", "description")
    page.run("() => [...document.querySelectorAll('.row button')].find((each) => each.innerText === 'Save').click()")
    page.see("Closest in the row, under seats", ROW)
    page.click("Write that sentence again")
    page.click("Use candidate 1")
    page.until(lambda: "77 seats" not in page.text(ROW), "The new sentence")
    page.click("Correct a cell")
    page.fill("food", NASTY, ROW)
    page.click("Save the cells")
    page.see("Row changed", ROW)
    assert NASTY in page.text(f"{ROW} dl") and has_focus(page)
    page.assert_sound()


def keep_house(page, rows, folder):
    page.go("data")
    page.click("Bring another sheet")
    page.upload("Choose a sheet", write_csv(folder / "newer.csv", rows[::-1]))
    page.click("Load the sheet")
    page.see("keep 29 texts and 4 approvals, and 1 row was marked")
    page.click("Rename newer.csv")
    page.fill("New name", NASTY)
    page.click("Save the name")
    page.click("Remove places.csv")
    page.click("Yes, remove it")
    page.until(lambda: count(page, ".named li") == 1, "The removal")
    assert NASTY in page.text(".named") and has_focus(page)
    page.go("models")
    page.see("Be brief.", ".named")
    with chat_server() as server:
        for label, text in {"Address": server.url, "Model": "big", "Key": KEY}.items():
            page.fill(label, text, "#judge")
        page.click("Connect the judge")
        page.see("Connected", "#judge")
        page.until(lambda: len(server.asked) > 5, "The judge's first rows")
        kept = page.run("() => JSON.stringify([{ ...localStorage }, { ...sessionStorage }, document.body.innerHTML])")
        assert KEY not in kept and {heard["Authorization"] for heard in server.heard} == {f"Bearer {KEY}"}
        page.click("Remove the judge")
        page.find("button", "Connect the judge")
    page.assert_sound()


def test_from_an_instruction_to_a_newer_copy(page, parrot, agreeing_judge, tmp_path):
    rows = [{key: row[key] for key in ("name", "food", "seats")} for row in shop_rows(30)]
    with command("--port", 0, "--workspace", tmp_path / "workspace", f"--set=lm={parrot(SAID)}") as server:
        page.goto(server.address)
        instruct(page, rows, tmp_path)
        hurry(page)
        mend(page)
        keep_house(page, rows, tmp_path)
