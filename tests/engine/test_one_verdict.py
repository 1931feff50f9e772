"""A text with its row gets one verdict, wherever it is written, served or checked."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from records import memorise
from servers import serving
from support import write_csv

import graftlm
from graftlm.app.writer import Writer
from graftlm.config.judging import Judging
from graftlm.config.settings import Decoding, Running, TrainSettings
from graftlm.core.result import Assessment, FieldText, Problem, Result
from graftlm.engine.check import Selection
from graftlm.engine.journal import Journal
from graftlm.model.verdicts import CUT, Assessor, checker_of, chosen_judges, needed_roles
from graftlm.storage.folder import read_spec
from graftlm.storage.models import SavedModel
from graftlm.tables.io.readers import read_row
from graftlm.verdict.calibration import Calibration
from graftlm.verdict.judges.choice import DEFAULT_JUDGES

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [{"note": note, "brand": "Aromi", "text": f"Aromi sells a {note}."} for note in ("cat", "dog", "apple")] * 8
LONG = " ".join(["cat"] + ["one two three"] * 20)


def verdict_of(outcome):
    """The app adds to a problem what only its page shows."""
    problems = [{key: each[key] for key in each.keys() - {"sentence", "closest"}} for each in outcome["problems"]]
    return Assessment.from_json(outcome | {"problems": problems})


@pytest.fixture(scope="module")
def shop(lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    model = memorise(ROWS, lm, out=folder, max_source_tokens=24, for_facts=False, kind="note:text", rename_share=0)
    assert model._model.spec.constants == {"brand": "Aromi"}
    return folder


@pytest.fixture
def model(shop, judge):
    return graftlm.load(shop, device="cpu")


def checked(model, row, text):
    return Assessment.from_json(graftlm.check([row | {"text": text}], "text", model=model, quiet=True)[0])


def test_every_entry_point_gives_the_same_verdict(model, shop):
    rows = [{"note": "cat"}, {"note": "dog", "brand": "Zizzi"}, {"note": LONG}]
    with serving(shop) as client:
        for row, verdict in zip(rows, ("pass", "review", "review"), strict=True):
            result = model.generate(row, check=True, quiet=True)
            served = client.post("/v1/generate", json={"inputs": row, "check": True}).json()
            writer = Writer(model._runtime, read_row(row))
            edited = {"number": 1, "texts": {"text": result.text}, "original": {}, "written": None, "problems": []}
            found = [served, writer.write([1], False)[1], writer.check([edited])[1]]
            for each in (*map(verdict_of, found), checked(shop, row, result.text)):
                # Only the search knows that a text reached the length limit.
                assert replace(each, problems=[]) == replace(result.assessment, problems=[])
                assert {*each.problems} == {*result.problems} or result.finish_reason == "length"
                assert (CUT in each.problems) == (row["note"] == LONG)
            assert (result.verdict, result.score >= 0.5) == (verdict, verdict == "pass") and result.pass_means


@pytest.mark.parametrize(("is_given", "verdict"), [(True, "pass"), (False, "review")])
def test_every_entry_point_relaxes_only_for_an_open_task_that_was_given(shop, judge, tmp_path, is_given, verdict):
    folder = shutil.copytree(shop, tmp_path / "open")
    manifest = json.loads((folder / "graftlm.json").read_bytes())
    manifest["model"] |= {"task": "open", "task_is_given": is_given}
    manifest["model"]["lexicons"]["text"]["must_state"] = []
    (folder / "graftlm.json").write_text(json.dumps(manifest))
    judge.rule = lambda evidence, claim: (0.01, 0.0)  # Nothing is supported, and nothing contradicted.
    model, row = graftlm.load(folder, device="cpu"), {"note": "cat"}
    result = model.generate(row, check=True, quiet=True)
    with serving(folder) as client:
        served = client.post("/v1/generate", json={"inputs": row, "check": True}).json()
    in_app = Writer(model._runtime, read_row(row)).write([1], False)[1]
    found = [result.assessment, checked(folder, row, result.text), *map(verdict_of, (served, in_app))]
    assert [(each.verdict, "task is open" in each.pass_means) for each in found] == [(verdict, is_given)] * 4
    scores = model.evaluate(ROWS[:1], metric=["passed", "unsupported"], quiet=True)
    assert scores["metrics"]["passed"] == 100 * is_given
    assert any("task is open" in warning for warning in scores["warnings"]) == is_given


def test_the_app_judges_a_lone_text_that_equals_the_sheets_own(model):
    texts = {"text": "Aromi sells a cat. Parking is free."}
    edited = {"number": 1, "texts": texts, "original": texts, "written": None, "problems": []}
    found = Writer(model._runtime, read_row({"note": "cat"} | texts)).check([edited])[1]
    assert [problem["kind"] for problem in found["problems"]] == ["unsupported"]


@pytest.mark.parametrize(
    ("cells", "passing"),
    [({}, ["Aromi", "It"]), ({"brand": "Zizzi"}, ["Zizzi", "It"]), ({"brand": ""}, ["It"])],
    ids=["absent", "changed", "empty"],
)
def test_a_rows_own_value_of_a_constant_is_its_evidence(model, cells, passing):
    found = {name: checked(model, {"note": "cat"} | cells, f"{name} sells a cat.") for name in ("Aromi", "Zizzi", "It")}
    assert [name for name in found if not found[name].problems] == passing


def test_a_row_whose_inputs_were_cut_cannot_pass_and_is_not_searched_again(model, monkeypatch):
    judged, result_of = [], Assessor.result
    monkeypatch.setattr(Assessor, "result", lambda *args: judged.append(args) or result_of(*args))
    result = model.generate({"note": LONG, "brand": "Zizzi"}, check=True, quiet=True)
    assert (result.verdict, result.score, len(judged)) == ("review", 0, 1) and CUT in result.problems


def test_nor_can_it_with_several_targets(judge):
    model = graftlm.load(FIXTURES / "format-6" / "fields", device="cpu")
    model._model.spec = model._model.spec.replace(max_source_tokens=8)
    assert CUT in model.generate({"text": LONG}, check=True, quiet=True).problems
    assert CUT not in model.generate({"text": "cat"}, check=True, quiet=True).problems


def test_a_required_phrase_is_evidence_with_its_cells_filled_in(model):
    row, text = {"note": "cat"}, "Aromi sells a cat. Parking is free for a cat."
    plain, ruled = (model._runtime.assessor(Decoding(require=rule)) for rule in ([], "Parking is free for a {note}."))
    assert [problem.kind for problem in plain.text(row, text).problems] == ["unsupported"]
    assert ruled.text(row, text).problems == []


def test_unsupported_is_a_view_of_the_problems():
    spans = {"unsupported": (0, 3), "contradicted": (4, 7), "repeated": (8, 13), "missing": None}
    found = Assessment(0.1, [Problem(kind, None, span, "") for kind, span in spans.items()], "Little.")
    result = Result("one two three", 0, "stop", [], [])
    assert (result.unsupported, result.with_verdict(found).unsupported) == (None, ["one", "two"])
    several = replace(result, _texts={"title": FieldText("red hat", 1.0)})
    assert several.with_verdict(replace(found, problems=[found.problems[0].of_field("title")])).unsupported == ["red"]


@pytest.mark.parametrize(
    ("scores", "chosen", "judged"), [([0.2, 0.6, 0.9], 1, 2), ([0.9, 0.95], 0, 1), ([0.1, 0.4, 0.3], 1, 3)]
)
def test_the_first_text_that_passes_is_chosen_or_else_the_best(model, monkeypatch, scores, chosen, judged):
    def assess(assessor, row, result):
        return Assessment(score := scores[int(result.text)], [Problem("missing", None, None, "")] * (score < 0.5), "?")

    monkeypatch.setattr(Assessor, "result", assess)
    first, *others = (Result(str(place), 0, "stop", [], []) for place in range(len(scores)))
    selection = Selection(model._runtime.assessor(Decoding()), {"note": "cat"}, Decoding())
    selection.after(replace(first, alternatives=others))
    assert (selection.best().text, len(selection.judged)) == (str(chosen), judged)


def test_the_command_gives_scores_and_says_once_what_a_pass_means(shop, judge, cli, tmp_path):
    judge.rule = lambda evidence, claim: (0.9, 0.0)
    table, out = write_csv(tmp_path / "new.csv", [{"note": "cat"}, {"note": "dog"}]), tmp_path / "out.csv"
    status, printed, notes = cli("generate", shop, "--data", table, "--out", out, "--json", "--threshold", 1)
    rows = list(map(json.loads, printed.splitlines()))
    assert status == 0 and [row["verdict"] for row in rows] == ["review"] * 2
    assert " ".join(notes.split()).count(rows[0]["pass_means"]) == 1
    written = [float(row["text_score"]) for row in csv.DictReader(out.read_text("utf-8-sig").splitlines())]
    assert written == pytest.approx([row["score"] for row in rows], abs=1e-4) and 0.5 < written[0] < 1


def test_a_request_may_set_the_threshold_but_name_no_judge(shop, judge):
    judge.rule = lambda evidence, claim: (0.9, 0.0)
    with serving(shop) as client:
        for path, body in (("generate", {"inputs": {"note": "cat"}}), ("completions", {"prompt": "note: cat"})):
            for extra, verdict in (({"threshold": 1}, "review"), ({"check": True}, "pass")):
                answer = client.post(f"/v1/{path}", json=body | extra).json()
                assert answer.get("choices", [answer])[0]["verdict"] == verdict
            for extra in ({"judge": "none"}, {"judge_url": client.address}, {"threshold": 2}):
                assert next(iter(extra)) in client.post(f"/v1/{path}", json=body | extra).json()["error"]["message"]
        assert {"score", "pass_means"} <= {
            *client.get("/openapi.json").json()["components"]["schemas"]["Text"]["properties"]
        }


def test_no_dump_holds_a_judges_url_and_only_a_local_judge_is_stored(lm):
    for kind in (TrainSettings, Running):
        settings = kind(judge="big", judge_url="SECRET").replace(device="cpu")
        assert settings.judging.judge_url == "SECRET"
        assert "SECRET" not in f"{settings!r} {settings.model_dump_json()} {settings.explicit()}"
    assert chosen_judges(DEFAULT_JUDGES, settings.judging) == DEFAULT_JUDGES
    assert chosen_judges(DEFAULT_JUDGES, Judging(judge=lm)).english == str(Path(lm).resolve())
    assert settings.judging.overridden({"judge": "other"}).judge_url is None
    with pytest.raises(graftlm.GraftError, match="judge_url has no effect without judge"):
        Judging.parse({"judge_url": "SECRET"})


def test_a_calibration_changes_only_the_manifest_and_holds_only_for_its_judge(shop, judge, tmp_path):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = shutil.copytree(shop, tmp_path / "copy")
    stored, before = SavedModel.open(folder), files()
    judges = checker_of(stored.spec, "text", Judging()).panel.names()
    stored.save_calibration("text", Calibration(threshold=0.75, risk=0.05, texts=90, judges=judges))
    assert [path.name for path, content in files().items() if before.get(path) != content] == ["graftlm.json"]
    spec = SavedModel.open(folder).spec
    assert spec.replace(calibrations={}).model_dump() == stored.spec.model_dump()
    runs = (Judging(), Judging(judge="none"), Judging(threshold=0.6))
    assert [checker_of(spec, "text", judging).threshold for judging in runs] == [0.75, 0.5, 0.6]


def test_training_further_drops_a_calibration_and_stores_no_url(shop, judge, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.verdict.judges.panel.load_api", lambda name, url, key: judge)  # Nothing is sent.
    monkeypatch.setenv("GRAFTLM_JUDGE_KEY", "SECRET")
    base, out = shutil.copytree(shop, tmp_path / "base"), tmp_path / "further"
    SavedModel.open(base).save_calibration("text", Calibration(threshold=0.75, risk=0.05, texts=90, judges={}))
    flags = ["--judge", "big", "--judge-url", "http://127.0.0.1/SECRET", "--steps", 1, "--set", "ground=true"]
    status, _, notes = cli("train", write_csv(tmp_path / "t.csv", ROWS), "--from", base, "--out", out, *flags)
    assert status == 0, notes
    spec = SavedModel.open(out).spec
    assert (spec.calibrations, spec.judges.english) == ({}, DEFAULT_JUDGES.english)
    assert [path.name for path in out.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == []


def test_a_journal_outlives_a_calibration_and_another_threshold(model, tmp_path):
    def keys(runtime):
        journal, job = Journal(tmp_path / "out.csv", runtime, False, [0]), ({0: {"note": "cat"}}, Decoding(check=True))
        return journal.keys(*job)

    before, graft = keys(model._runtime), model._model
    graft.spec = graft.spec.replace(calibrations={"text": Calibration(threshold=0.7, risk=0.05, texts=90, judges={})})
    assert keys(replace(model._runtime, judging=Judging(judge="none", threshold=0.9))) == before


def test_prose_among_the_known_cells_needs_the_judge_of_summaries(colours):
    stored, story = SavedModel.open(colours), "We began in a shed by the sea. We now sell fruit in many towns."
    assert "summaries" not in needed_roles(stored.spec, stored.columns())
    assert "summaries" in needed_roles(stored.spec.replace(constants={"story": story}), stored.columns())


def test_a_stored_threshold_of_zero_is_damage(colours):
    manifest = json.loads((colours / "graftlm.json").read_bytes())
    manifest["model"]["calibrations"] = {"text": {"threshold": 0, "risk": 0.05, "texts": 90, "judges": {}}}
    with pytest.raises(graftlm.GraftError, match="threshold"):
        read_spec(manifest, colours)
