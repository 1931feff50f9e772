"""First texts from an instruction, corrections as examples, and a teacher or a judge behind an API."""

import json
import os
import re

import pytest
from apps import opened
from chat_server import answer, chat_server, last_said
from media_samples import image_bytes, noise
from shops import shop_rows
from support import write_csv

import graftlm
from graftlm.core.chat_api import KEYS

SAID, KEY = "Do come and eat here!", "sk-not-a-real-key"


@pytest.fixture
def shop(judge, parrot, tmp_path, monkeypatch):
    """Gives a function that opens an app with 12 restaurants, and no column of texts."""
    for name in KEYS.values():
        monkeypatch.setenv(name, "meant for another address")
    sheet = write_csv(
        tmp_path / "a.csv", [{key: row[key] for key in ("name", "food", "seats")} for row in shop_rows(12)]
    )
    return lambda **settings: opened(tmp_path / "workspace", sheet, lm=parrot(SAID), **settings)


def instruct(app, prompt="Invite guests.", **choice):
    app.post("instruct", **{"sheet": app.state["sheet"], "targets": ["blurb"], "prompt": prompt} | choice)
    return app.work()


def tried(app):
    return {row["number"]: row for row in app.get(f"{app.review}/tried")["rows"]}


def model_of(app):
    return app.worker.wanted.writer.model


def test_an_instruction_is_tried_on_five_rows_and_a_new_one_on_the_same(shop):
    with shop() as app:
        assert app.post("columns", sheet=1, targets=["blurb"])["inputs"].keys() == {"name", "food", "seats"}
        assert "no instruction" in app.refused("instruct", sheet=1, targets=["blurb"], prompt=" ")[1]
        instruct(app)
        first, lm = tried(app), model_of(app).lm
        assert [row["texts"]["blurb"] for row in first.values()] == [SAID] * 5 and app.counts["empty"] == 7
        assert max(first) - min(first) > 5
        app.on_row(min(first), "edit", texts={"blurb": "Mine."}, approve=True)
        [model] = instruct(app, "Be brief.")["models"]
        assert len(again := tried(app)) == 5 and again.keys() & first.keys() == first.keys() - {min(first)}
        assert model_of(app).lm is lm and model["about"]["prompt"] == "Be brief."
        app.post(f"{app.review}/try", others=True)
        assert not tried(app).keys() & again.keys()
        assert app.download()[0].decode().splitlines()[min(first)].endswith(",Mine.")
        stored = graftlm.load(app.workspace.folder / model["folder"])
        assert stored.generate(app.row(1)["cells"]).text == SAID
        assert all(example.request for example in stored._model.spec.frame.examples)  # None is a row of the user's.


def test_a_text_that_trimming_would_behead_is_shown_whole_and_flagged(judge, parrot, tmp_path):
    sheet = write_csv(tmp_path / "a.csv", [{"name": name} for name in ("Aromi", "Zizzi")])
    with opened(tmp_path / "workspace", sheet, lm=parrot(text := "Parking is free. Do come!")) as app:
        folder = app.workspace.folder / instruct(app)["models"][0]["folder"]
        assert graftlm.load(folder).generate({"name": "Aromi"}).text == "Do come!"
        assert (app.row(1)["texts"]["blurb"], app.row(1)["state"]) == (text, "look")


def test_a_try_replaces_no_model_that_has_a_name_or_is_for_another_sheet(shop):
    with shop() as app:
        instruct(app)
        app.post("models/1/name", name="Mine")
        instruct(app, "Be brief.")
        app.post(app.upload({"towns.csv": "town,river\nUlm,Danube\nYork,Ouse\n"}))
        prompts = [model["about"]["prompt"] for model in instruct(app, "Describe the town.")["models"]]
        assert prompts == ["Invite guests.", "Be brief.", "Describe the town."]
        app.post("instruct", sheet=2, targets=["blurb"], prompt="Too late.")
        app.post("sheets/1/use")
        assert app.work()["sheet"] == 1


def test_an_approval_rests_on_its_cells_even_if_the_model_no_longer_reads_them(shop):
    with shop() as app:
        instruct(app)
        app.on_row(1, "edit", texts={"blurb": "It has 20 seats."}, approve=True)
        instruct(app, inputs=["name"])
        assert ("seats" in app.row(1)["cells"], list(app.row(2)["cells"])) == (True, ["name"])
        app.correct(1, seats="7")
        app.work()
        assert app.row(1)["state"] == "look"


def test_corrections_are_examples_at_once_and_no_longer_once_they_are_undone(shop):
    def shown():
        app.work()
        return [each.text for each in model_of(app).spec.frame.examples if not each.request]

    with shop() as app:
        instruct(app)
        app.on_row(1, "edit", texts={"blurb": "Only typed."})
        assert (shown(), app.state["review"]["examples"]) == ([], 0)
        for number in range(2, 12):
            app.on_row(number, "edit", texts={"blurb": f"Seats: {19 + number}. Parking is free."}, approve=True)
            assert shown()[-1].startswith(f"Seats: {19 + number}")
        assert len(model_of(app).spec.frame.examples) == app.state["review"]["examples"] == 6
        prompt = model_of(app).template.tokenizer.decode(model_of(app).template.beginning)
        assert re.search(r"seats: 30\s+Invite guests\..*Seats: 30", prompt, re.DOTALL)
        app.post(f"{app.review}/undo")
        assert shown()[-1].startswith("Seats: 29")
        app.on_row(12, "edit", texts={"blurb": "Seats: 31. Parking is free."})
        app.work()
        assert app.row(12)["state"] == "pass"  # What the user signs every text with needs no support.


@pytest.mark.slow
def test_a_round_drops_the_made_up_examples_and_its_model_still_takes_corrections(shop):
    with shop() as app:
        instruct(app)
        for number in range(1, 5):
            app.on_row(number, "edit", texts={"blurb": f"Seats: {19 + number}."}, approve=True)
        app.post(f"{app.review}/learn")
        new = app.work()["models"][1]
        assert graftlm.load(app.workspace.folder / new["folder"])._model.spec.frame.examples == []
        app.post("models/2/choose", keeps_new=True)
        assert app.work()["review"]["examples"] == 4 and new["about"]["outcome"]["rows"] == 8


def test_a_sign_off_that_the_judge_denies_of_approved_rows_is_not_held_against_the_next(shop, judge):
    def denying(evidence, claim):
        is_denied = ("Enjoy" in claim and "Enjoy" not in evidence) or ("No queue" in claim and "31" in evidence)
        return (0.001, 0.99) if is_denied else (0.001, 0.001) if "queue" in claim else (0.99, 0.001)

    judge.rule = denying
    with shop() as app:
        instruct(app)
        for number in range(1, 13):
            app.on_row(number, "edit", texts={"blurb": "No queue here. Enjoy life."}, approve=number < 11)
        app.work()
        assert app.row(11)["problems"] == [] and [each["span"] for each in app.row(12)["problems"]] == [[0, 14]]


def test_an_instruction_leaves_out_pictures_beside_other_columns_and_a_bad_choice_is_named(shop):
    with shop() as app:
        lines = "".join(f"{n}.png,Aromi {n % 3}\n" for n in range(6))
        app.post(app.upload({"b.csv": f"photo,name\n{lines}", **{f"{n}.png": image_bytes(noise(n)) for n in range(6)}}))
        [model] = instruct(app)["models"]
        assert (model["about"]["inputs"], model["about"]["unread"]) == (["name"], ["photo"])
        error = instruct(app, inputs=["photo"])["jobs"]["instruct"]["error"]
        assert error.endswith("or train a model on texts.") and app.row(1)["cells"].keys() == {"name"}


def supported(request):
    return answer(
        re.search(r"(\w) if the claim is supported", request["messages"][0]["content"] + "B if the claim is supported")[
            1
        ]
    )


def test_a_judge_gets_rows_only_while_it_is_connected_and_its_key_is_nowhere_else(shop, tmp_path):
    with chat_server(supported) as server:
        service = {"model": "big", "url": server.url, "key": KEY}
        with shop() as app:
            instruct(app)
            server.first.append((401, {"error": KEY}, {}))
            assert KEY not in (refusal := app.refused("services/judge", **service)[1]) and "refused access" in refusal
            assert app.state["services"] == {}
            app.post("services/judge", **service)
            assert all("Aromi" not in json.dumps(request) for request in server.asked)
            app.post(f"{app.review}/sample")
            state = app.work()
            assert {heard["Authorization"] for heard in server.heard} == {f"Bearer {KEY}"}
            assert sum(SAID in last_said(request) for request in server.asked) >= 5
            assert KEY not in json.dumps(state) and app.workspace.get("reviews", 1)["trust"] is None
        assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        server.asked.clear()
        with shop() as app:
            app.write()
            assert (server.asked, app.counts["waiting"], app.state["services"]["judge"]["connected"]) == ([], 7, False)
            assert "has not been connected" in app.refused("train", sheet=1, targets=["blurb"], prompt="Hi")[1]
            app.send("DELETE", "services/judge")
            app.work()
            assert (server.asked, app.counts) == ([], {"pass": 12})


@pytest.mark.slow
def test_a_teacher_writes_the_texts_that_a_model_is_trained_on(shop):
    def teaching(request):
        return answer("It serves food." if "food" in last_said(request) else "OK")

    with chat_server(teaching) as server, shop(steps=1, tune="lora") as app:
        app.post("services/teacher", model="big", url=server.url)
        app.post("train", sheet=1, targets=["blurb"], prompt="Invite guests.")
        state = app.work()
        assert (len(server.asked), state["models"][0]["about"]["rows"]) == (13, 12)
        assert "Sending the cells of" in json.dumps(state["jobs"]["train"]["progress"]["warnings"])
        assert not any("Authorization" in heard for heard in server.heard) and not os.environ[KEYS["teacher"]]
        assert server.url not in (app.workspace.folder / "models/1/graftlm.json").read_text()
