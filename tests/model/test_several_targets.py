"""Steering, verdicts and scores of a model that writes two texts and a label."""

from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from shops import INVENTED, shop_rows
from support import train

from graftlm.core.records import Codec
from graftlm.core.result import FieldText
from graftlm.tables.schema.fields import Field

ROWS = [
    row | {"title": f"Visit {row['name']}.", "size": "large" if int(row["seats"]) > 50 else "small"}
    for row in shop_rows()
]
ROW = ROWS[0]
INPUTS = {name: cell for name, cell in ROW.items() if name not in ("title", "text", "size")}
VALUES = {name: ROW[name] for name in ("title", "text", "size")}


@pytest.fixture(scope="module")
def model(lm):
    return train(ROWS, lm, target=["title:text", "text:text", "size:label"], steps=1, ground=False, summary_rows=0)


def problems(assessor, **changes):
    texts = {name: FieldText(text, 1.0) for name, text in (VALUES | changes).items()}
    return [(each.field, each.kind, each.column) for each in assessor.texts(INPUTS, texts).problems]


@pytest.mark.parametrize(
    ("fields", "values", "written"),
    [
        ([Field(name="a")], {"a": "x\n\nb: y"}, "x\n\nb: y"),
        ([Field(name="a", kind="label")], {"a": "x"}, "a: x\n"),
        ([Field(name="a", breaks=2), Field(name="b")], {"b": "", "a": "x\ny"}, "b:\na: x\ny\n\n"),
    ],
)
def test_only_a_lone_text_is_written_bare(fields, values, written):
    assert Codec.of(fields).join(values) == written and Codec.of(fields).split(written) == values


def test_each_text_learns_what_it_must_state(model):
    lexicons = model._model.spec.lexicons
    assert list(lexicons) == ["text", "title"] and lexicons["title"].must_state == ["name"]
    assert {"name", "food"} <= set(lexicons["text"].must_state)


def test_steering_counts_each_fact_in_the_text_that_must_state_it(model):
    reader, codec = model._model.reader(INPUTS), model._model.spec.codec
    of_text = len(reader.readers["text"].required)
    assert reader.faults("title: Visit", [" us", f" {ROW['name']}"]) == [(of_text + 1, 0), (of_text, 0)]
    assert reader.faults(codec.join(VALUES), [""]) == [(0, 0)]
    assert reader.faults(codec.join(VALUES | {"title": "Visit us."}), [""]) == [(0, 1)]


def test_a_steered_search_writes_and_checks_every_field(judge, model):
    result = model.generate(INPUTS, steer=True, beams=2, check=True, max_chars=12)
    assert list(result.fields) == list(VALUES) and result.fields["size"] in ("small", "large")
    assert {("title", "missing"), ("text", "missing")} <= {(each.field, each.kind) for each in result.problems}


def test_each_field_has_its_own_problems(judge, model):
    assessor = model._runtime.assessor(model._model.spec.decoding)
    assert problems(assessor, text=f"{ROW['text']} {INVENTED}", title="Visit us.") == [
        ("title", "missing", "name"),
        ("text", "unsupported", None),
    ]
    assert problems(assessor) == []
    unsure = assessor.texts(INPUTS, {"size": FieldText("small", 0.6)})
    assert [(each.field, each.kind) for each in unsure.problems] == [("size", "unchecked")]


@pytest.mark.parametrize(("is_given", "expected"), [(True, []), (False, [("text", "unsupported", None)])])
def test_only_an_open_task_that_the_user_set_needs_no_support(judge, model, is_given, expected):
    assessor = model._runtime.assessor(model._model.spec.decoding)
    assessor = replace(assessor, spec=assessor.spec.replace(task="open", task_is_given=is_given))
    assert problems(assessor, text=f"{ROW['text']} {INVENTED}") == expected


def test_an_evaluation_scores_each_field_and_checks_the_tables_own_records(judge, model, tmp_path):
    rows = [ROWS[0], ROWS[1] | {"size": ""}]
    report = model.evaluate(rows, metric="chrf", beams=1, max_chars=12, report=tmp_path / "report.html")
    assert list(report["metrics"]) == ["title chrf", "text chrf", "size accuracy", "size f1", "all_right"]
    assert [report["settings"][name]["examples"] for name in ("text chrf", "size f1")] == [2, 1]
    page = BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser")
    assert "for 2 of the table's own texts" in " ".join(page.text.split())
