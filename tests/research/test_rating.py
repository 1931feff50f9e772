"""The answers here are scripted. They are nobody's judgement."""

import json
import re
import signal
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pytest
from media_samples import noise
from starlette.testclient import TestClient
from support import write_csv

from graftlm import GraftError
from graftlm.model.columns import Columns
from graftlm.research.rating import (
    QUESTIONS,
    Item,
    RatingsFile,
    agreement,
    make_app,
    order_for,
    read_ratings,
    secret_path,
    summarise_ratings,
)

ROWS = [
    {"photo": "a.png", "hint": f"row {i}", "alpha_system": f"fine <i>{i}", "beta_system": f"poor {i}"} for i in range(2)
]


def rating(rater, item, yes, system="a", rows=1):
    return {"rater": rater, "item": item, "systems": {system: rows}} | dict.fromkeys(QUESTIONS, yes)


def test_a_rater_goes_through_every_text_blind_and_by_keyboard(tab, cli, tmp_path):
    noise(0, (16, 16)).save(tmp_path / "a.png")
    ratings, table = tmp_path / "ratings.jsonl", write_csv(tmp_path / "texts.csv", ROWS)
    words = ["rate", table, "--ratings", ratings, "--port", "0", "--input", "photo", "--input", "hint"]
    words += ["--output", "alpha_system", "--output", "beta_system"]
    with subprocess.Popen([sys.executable, "-m", "graftlm", *words], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            for number in range(4):
                if number % 2 == 0:  # the rater comes back later
                    tab.goto(address)
                    tab.get_by_label("Your name").fill("<First>  & co" if number == 0 else "<first> & co")
                    tab.keyboard.press("Enter")
                    if number:
                        tab.get_by_role("link", name="That was me").click()
                tab.get_by_text(f"Text {number + 1} of 4").wait_for()
                assert "_system" not in tab.content()
                assert tab.evaluate("document.images[0].decode().then(() => document.images[0].naturalWidth)") == 16
                text = tab.locator("article .text").inner_text()
                assert re.fullmatch(r"(fine <i>|poor )\d", text.strip())
                for _ in QUESTIONS:
                    tab.keyboard.press("Tab")
                    tab.keyboard.press("Space" if "fine" in text else "ArrowRight")
                with tab.expect_navigation():
                    tab.keyboard.press("Enter")
                assert len(read_ratings(ratings)) == number + 1
            assert "Thank you, <first> & co." in tab.inner_text("body")
            for place, body, status in ((address, b"rater=x", 422), (address.rpartition("/")[0], None, 404)):
                with pytest.raises(HTTPError, match=str(status)):
                    urlopen(place, body)
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    systems = json.loads(cli("rate", "--ratings", ratings, "--json")[1])["systems"]
    assert [set(system["rates"].values()) for system in systems.values()] == [{100}, {0}]
    assert "consistency     100.0" in cli("rate", "--ratings", ratings)[1]


def test_an_answer_can_be_corrected_and_a_taken_name_is_asked_about(tmp_path):
    path, items = tmp_path / "ratings.jsonl", [Item(key, {}, f"text {key}", {"a": 1}) for key in "xy"]

    def start():
        return TestClient(make_app(items, Columns([]), RatingsFile(path, items), secret_path(path)))

    link, client = secret_path(path), start()
    assert "Text 1 of 2" in client.get(link, params={"name": "Cleo"}).text
    assert "has started already" in client.get(link, params={"name": "cleo"}).text
    first = order_for("Cleo", items)[0]
    answer = {"rater": "Cleo", "item": first.key} | dict.fromkeys(QUESTIONS, "yes")
    assert "Previous text" in client.post(link, data=answer).text
    client = start()  # The link outlives a restart.
    again = client.get(link, params={"rater": "cleo", "text": 1}).text
    assert first.text in again and again.count("checked>") == len(QUESTIONS)
    assert "Text 2 of 2" in client.post(link, data=answer | {"rater": "cleo", "typicality": "no"}).text
    summary = summarise_ratings(read_ratings(path))
    assert (summary["raters"], summary["ratings"], summary["systems"]["a"]["rates"]["typicality"]) == (1, 1, 0)
    assert "ask whoever runs the page" in client.get("/old-link").text
    refused = client.post(link, data=answer | {"rater": "x" * 5000})
    assert (refused.status_code, refused.headers["referrer-policy"], len(read_ratings(path))) == (413, "no-referrer", 2)


def test_a_few_equal_answers_leave_a_wide_interval():
    found = summarise_ratings([rating("a", str(i), False) for i in range(3)])["systems"]["a"]
    assert found["intervals"]["typicality"] == pytest.approx([0, 56.15], abs=0.01)


def test_each_rater_has_an_order_that_stays():
    items = [Item(str(i), {}, "", []) for i in range(20)]
    assert order_for("a", items) == order_for("a", items[::-1]) != order_for("b", items)


def test_intervals_are_over_texts():
    once = [rating("a", str(i), i < 303) for i in range(425)]
    thrice = [first | {"rater": rater} for first in once for rater in "abc"]
    for ratings in (once, thrice):
        found = summarise_ratings(ratings)["systems"]["a"]
        assert found["rates"]["typicality"] == pytest.approx(71.3, abs=0.05)
        assert np.ptp(found["intervals"]["typicality"]) / 2 == pytest.approx(4.3, abs=0.3)


def test_agreement_of_krippendorffs_binary_example():
    answers = np.array([[0, 1, 0, 0, 0, 0, 0, 0, 1, 0], [1, 1, 1, 0, 0, 1, 0, 0, 0, 0]])
    assert agreement(np.c_[answers.sum(0), [2] * 10]) == pytest.approx(0.095, abs=1e-3)
    assert agreement(np.array([[3, 3], [0, 2], [1, 1]])) == 1
    assert agreement(np.array([[1, 1], [0, 1]])) is None


def test_a_crash_in_mid_line_loses_only_that_rating(tmp_path, capsys):
    path, item = tmp_path / "ratings.jsonl", Item("key", {}, "text", {"a": 1})
    RatingsFile(path, [item]).add("first", item, dict.fromkeys(QUESTIONS, True))
    path.write_bytes(path.read_bytes() + path.read_bytes()[:30])
    RatingsFile(path, [item]).add("first", item, dict.fromkeys(QUESTIONS, False))
    summary = summarise_ratings(read_ratings(path))
    assert (summary["ratings"], summary["systems"]["a"]["rates"]["typicality"]) == (1, 0)
    assert "line 2: this rating was cut short" in capsys.readouterr().err
    with pytest.raises(GraftError, match="of other texts, inputs or systems"):
        RatingsFile(path, [Item("key", {}, "text", {"a": 1, "b": 1})])


def test_a_text_counts_for_each_row_that_has_it():
    found = summarise_ratings([rating("r", "usual", False, rows=99), rating("r", "rare", True)])
    assert found["systems"]["a"]["rates"]["typicality"] == 1


def test_another_file_is_never_added_to(tmp_path):
    with pytest.raises(GraftError, match="line 1 is no rating"):
        RatingsFile(write_csv(tmp_path / "texts.csv", ROWS), [])


def test_ratings_of_the_first_format_are_read(tmp_path):
    (tmp_path / "old.jsonl").write_text(
        '{"format_version": 1, "rater": "r", "item": "k", "systems": {"a": 1, "b": 2}, "grammaticality": true, '
        '"non_redundancy": false, "consistency": true, "typicality": true, "text": "t", "time": "2026-01-01T00:00Z"}\n'
    )
    assert list(summarise_ratings(read_ratings(tmp_path / "old.jsonl"))["systems"]["b"]["rates"].values()) == [
        100,
        0,
        100,
        100,
    ]
