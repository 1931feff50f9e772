"""The benchmark of prose, on made-up data and a tiny LM."""

import csv
import importlib
import json
import lzma
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

NAMES = ["Alder Tee", "Birch Tank", "Cedar Short", "Dune Hoodie", "Elm Jacket", "Fern Pant", "Gorse Top", "Heath Vest"]


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    names = ("prose", "prose_reading", "prose_works", "provenance", "tables")
    return SimpleNamespace(**{name.removeprefix("prose_"): importlib.import_module(name) for name in names})


@pytest.fixture
def folders(scripts, tmp_path, monkeypatch):
    """Gives the words that name a made-up shop's data, a folder to work in and one for the record."""
    monkeypatch.setattr(scripts.works, "HELD_PRODUCTS", 2)
    (tmp_path / "products").mkdir()
    rows = []
    for index, name in enumerate(NAMES):
        main = {"sku": f"P{index}", "product_type": "configurable", "attribute_set_code": "Top", "name": name}
        main |= {"categories": "Men", "price": 20 + index, "description": f"<p>Our own words on the {name}.</p>"}
        main |= {"additional_attributes": f"material=Wool|Silk,pattern={('Solid', 'Striped')[index % 2]}"}
        variant = main | {"sku": f"P{index}-S", "product_type": "simple", "configurable_variations": ""}
        rows += [variant, main | {"configurable_variations": f"sku=P{index}-S,size=S"}]
    with lzma.open(tmp_path / "products" / "export.csv.xz", "wt", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return [str(tmp_path), str(tmp_path / "work"), f"--results={tmp_path}"]


def test_no_run_trains_on_a_product_that_it_or_the_test_holds_out(scripts, folders, tmp_path):
    test, validation = (scripts.works.products(tmp_path, split) for split in ("test", "validation"))
    for table, held in ((test, test.held), (validation, test.held + validation.held)):
        assert {row["name"] for row in table.training} == set(NAMES) - {NAMES[index] for index in held}
    assert len(validation.training) == 2 * 4 and "Our own words" not in test.sheet([0], tmp_path / "s").read_text()


@pytest.mark.slow
def test_runs_are_made_once_read_blind_and_tabled(scripts, folders, cli, lm, tmp_path, monkeypatch):
    commands = []

    def in_this_process(words, stem):
        commands.append(words)
        status, printed, log = cli(*words)
        assert not status, log
        stem.with_suffix(".out").write_text(printed, encoding="utf-8")
        return dict.fromkeys(("seconds", "cpu_seconds"), 10 + 3 * printed.count("\n")) | {"gb": 1}

    monkeypatch.setattr(scripts.prose, "run_graftlm", in_this_process)
    tiny = ["--lm", lm, "--steps", "1", "--set", "summary_rows=0"]
    monkeypatch.setitem(scripts.works.SYSTEMS, "small", scripts.works.System(tiny, ["--max-new-tokens", "4"], False))
    for more in ([], [], ["--whole"]):
        scripts.prose.main([*folders, "--work", "products", "--system", "small", *more])
    assert [words[0] for words in commands] == ["train", *["generate"] * 6]

    scripts.reading.main([*folders, "sheet", "taught"])
    sheet = tmp_path / "work" / "reading" / "products-test.md"
    ids = re.findall(r"### Text (\w+)", text := sheet.read_text("utf-8"))
    assert len(ids) == 2 and "- material: Wool; Silk" in text and "small" not in text and "Our own" not in text
    labels = [{"id": name, "true": True, "faults": [], "fit": name == ids[0], "praise": []} for name in ids]
    path = tmp_path / "labels.jsonl"
    path.write_text("\n".join(map(json.dumps, [*labels, labels[0] | {"id": "other"}])))
    with pytest.raises(SystemExit, match="other: no text has this id"):
        scripts.reading.main([*folders, "labels", "products", str(path)])
    path.write_text("\n".join(map(json.dumps, labels)))
    scripts.reading.main([*folders, "labels", "products", str(path)])
    scripts.reading.main([*folders, "sheet", "products"])
    assert "### Text" not in sheet.read_text("utf-8")

    stored = (tmp_path / "prose.json").read_text("utf-8")
    assert "model-labelled" in stored and "Our own" not in stored and not any(name in stored for name in NAMES)
    table = scripts.tables.prose(json.loads(stored))
    assert "| 2/2 (34%–100%) | Fit: 1/2;" in table and table.endswith("| 1.0 | 3.0 |")


def test_an_opening_masks_the_rows_name_however_it_is_shortened(scripts):
    texts = ["Alder Trail Tee is soft.", "Alder Tee is soft.", "The Alder's hem.", "Meet the Alder.", "Trail days!"]
    found = [scripts.prose.opening(text, "Alder Trail Tee", 2) for text in texts]
    assert found == ["NAME is", "NAME is", "the NAME", "meet the", "trail days"]


def test_an_echo_has_turns_or_a_long_run_of_the_dialogue(scripts):
    said = "it began when I fell on the stairs of my house last week"
    texts = ["Doctor: Well? Patient: Bad.", f"She says {said}.", "Patient: a woman who fell on the stairs."]
    assert [scripts.prose.echoes(text, f"Doctor: Well?\n Patient: {said}") for text in texts] == [True, True, False]


def test_labels_must_fit_their_text_and_their_row(scripts):
    case = scripts.works.Case([], {"name": "Ada Vell", "team": "Reds [start: 1990; end: 1992]; Blues"}, "")
    assert scripts.reading.facts_of(case) == ["name: Ada Vell", "team: Reds [start: 1990; end: 1992]", "team: Blues"]
    good = {"true": False, "faults": ["in Oslo"], "stated": [1, 3]}
    changes = [{}, {"true": True}, {"true": "no"}, {"faults": ["in Rome"]}, {"stated": [4]}]
    faults = [scripts.reading.fault_of(good | change, "people", case, "Ada played in Oslo.") for change in changes]
    assert faults[0] is None and all(faults[1:])


def test_praise_counts_once_for_a_text_and_facts_and_numbers_are_pooled(scripts):
    def figure(key, *labels):
        found = scripts.reading.figures([{"true": True} | label for label in labels])[key]
        return found["count"], found["of"]

    lists = (["Perfect", "perfect fit"], ["perfect for"], ["imperfect"])
    assert figure("praise", *({"fit": True, "praise": praise} for praise in lists)) == (2, 3)
    assert figure("stated", {"facts": 4, "stated": [1, 1, 2]}, {"facts": 2, "stated": [2]}) == (3, 6)
    assert figure("right", {"numbers": 5, "right": 4}, {"numbers": 0, "right": 0}) == (4, 5)


def test_a_result_keeps_none_of_the_rows_that_a_model_stores(scripts):
    stored = {"frame": {"examples": [["a row", "its text"]]}, "routes": [{"score": 1, "sample": "a row"}]}
    assert scripts.provenance.without_rows(stored) == {"frame": {"examples": 1}, "routes": [{"score": 1}]}
