import math
from typing import get_args

import pytest
import torch
from bs4 import BeautifulSoup
from media_samples import noise, sound_bytes, tone
from shops import INVENTED, shop_rows
from support import COLOURS, METHODS, train, untrained, write_csv
from transformers import AutoModelForCausalLM

from graftlm.core.result import FieldText, ProblemKind, Result
from graftlm.evaluation import evaluate
from graftlm.evaluation.pages.evaluation import attention_picture
from graftlm.evaluation.pages.render import line_chart
from graftlm.search.interface import Targets
from graftlm.verdict.checker import Checker
from graftlm.web.pages import PROBLEMS

pytestmark = pytest.mark.slow

NASTY = "</dd><script>document.title='run'</script>"


def result_of(text):
    return Result(text, 0.0, "stop", [], [], _texts={"text": FieldText(text, 1.0)})


def test_the_page_holds_everything_and_users_text_stays_text(lm, tiny_encoder, tab, tmp_path):
    rows = [
        {
            "photo": noise(i, (16, 16)),
            "clip": sound_bytes(tone(0.2, 300 * (i + 1))),
            NASTY: f"{NASTY} {i}",
            "text": text,
        }
        for i, text in enumerate(["one two", "three", NASTY])
    ]
    kinds = {"image": {"model": tiny_encoder("dinov2")}, "audio": {"model": tiny_encoder("whisper")}}
    inputs = {"photo": "image", "clip": "audio", NASTY: "text"}
    model = train(rows[:2], lm, input=inputs, kinds=kinds, valid=rows[:2], validate_every=10, steps=40)
    scores = model.evaluate(rows, report=tmp_path / "report.html")
    asked = []
    tab.on("request", lambda request: asked.append(request.url))
    tab.goto((tmp_path / "report.html").as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [tab.url]
    assert (tab.title(), tab.locator("script").count()) == ("Evaluation of text", 0)
    assert tab.locator("h2").all_inner_texts() == [
        *("Verdict", "Rows that could not be checked (3)", "Scores", "Input use", "Training"),
        *("Best examples", "Worst examples"),
    ]
    assert f"{scores['metrics']['chrf']:.2f}" in tab.locator("tr", has_text="chrF2").inner_text()
    assert tab.locator("article").last.locator("dd").last.inner_text() == NASTY
    assert tab.evaluate("[...document.querySelectorAll('dd img')].map(image => image.naturalWidth)") == [16] * 6
    assert tab.locator(".chart img").evaluate("image => image.naturalWidth") > 400
    tab.wait_for_function("[...document.querySelectorAll('audio')].every(sound => sound.duration > 0.19)")
    assert tab.locator("main > article", has_text="row 1").locator("figcaption").all_text_contents() == ["one", "two"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("metric", ["chrf", "passed"])
def test_it_opens_with_a_verdict_and_marks_every_wrong_word(judge, lm, tmp_path, monkeypatch, metric):
    judge.rule = lambda evidence, claim: (0.999, 0.001) if ("small" in evidence) == ("small" in claim) else (0.001, 0.9)
    rows = [{"size": "small", "count": str(n), "text": "a small cat."} for n in range(8)]
    rows += [{"size": "large", "count": str(n), "text": "a large cat."} for n in range(8, 20)]
    model = train(rows, lm, input=["size:label", "count:number"], must_state="size", steps=1, summary_rows=0)
    small = result_of("a small cat.")
    monkeypatch.setattr(evaluate, "generate", lambda runtime, rows, *args: [small] * len(rows))
    model.evaluate(rows, report=tmp_path / "report.html", metric=metric)
    page = BeautifulSoup((tmp_path / "report.html").read_text(encoding="utf-8"), "html.parser")
    verdict = " ".join(page.select_one("main > section").text.split())
    assert verdict.startswith("Verdict 12 of 20 texts have a problem, so read every text before use. Copying another")
    assert "40% pass" in verdict and "100% for 20 of the table's own" in verdict and "Baseline: 100 for" in verdict
    marks = [" ".join(mark.text for mark in row("mark")) for row in page.select("#failed article")]
    assert len(marks) == 12 and all("large" in marked and "small" in marked for marked in marks)


@pytest.fixture(scope="module")
def shops(lm):
    return train(shop_rows(), lm, steps=1, summary_rows=0)


def write(monkeypatch, texts):
    results = [result_of(text) for text in texts]
    monkeypatch.setattr(evaluate, "generate", lambda runtime, rows, decoding, indices: [results[i] for i in indices])


def test_texts_that_were_only_unchecked_have_not_failed(shops, tmp_path, monkeypatch):
    write(monkeypatch, [row["text"] for row in shop_rows(6, seed=1)])
    scores = shops.evaluate(shop_rows(6, seed=1), metric="passed", report=tmp_path / "report.html")
    page = " ".join(BeautifulSoup((tmp_path / "report.html").read_text(encoding="utf-8"), "html.parser").text.split())
    assert "Rows that could not be checked (6)" in page and "Rows that failed" not in page and "0% pass" not in page
    assert scores["verdicts"] == {"texts": 6, "unchecked": 6}


def test_a_column_that_every_text_states_is_not_called_ignored(shops, monkeypatch):
    write(monkeypatch, [row["text"] for row in shop_rows(12)])
    monkeypatch.setattr(evaluate, "IGNORED_BELOW", 100)
    warnings = shops.evaluate(shop_rows(12), metric=["chrf", "input_use"])["warnings"]
    assert len(warnings) == 1 and "ignores the input 'owner'" in warnings[0]


def test_the_metrics_of_verdicts_share_one_assessment_of_each_text(judge, shops, monkeypatch):
    rows, assessed, call = shop_rows(4, seed=1), [], Checker.__call__
    write(monkeypatch, [rows[0]["text"] + f" {INVENTED}", *(row["text"] for row in rows[1:])])
    monkeypatch.setattr(Checker, "__call__", lambda *given: assessed.append(call(*given)) or assessed[-1])
    report = shops.evaluate(rows, metric=["passed", "score", "unsupported", "unsupported_texts"])
    expected = {"passed": 75, "unsupported": 100 / 9, "unsupported_texts": 25}
    assert report["metrics"] == pytest.approx(expected | {"score": sum(each.score for each in assessed) / 4})
    assert len(assessed) == 4 and report["pass_means"] == assessed[0].pass_means


def test_every_kind_of_problem_has_words_for_the_pages():
    assert set(PROBLEMS) == set(get_args(ProblemKind))


def test_the_command_writes_it_also_without_a_metric_of_texts(colours, cli, tmp_path):
    words = ["evaluate", colours, write_csv(tmp_path / "rows.csv", COLOURS), "--metric", "perplexity", "--report"]
    assert cli(*words, tmp_path / "report.html")[0] == 0
    assert "<b>apple</b>" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert cli(*words, tmp_path / "short.html", "--stop", "pl")[0] == 0
    assert "<b>ap</b>" in (tmp_path / "short.html").read_text(encoding="utf-8")
    for place in (tmp_path / "rows.csv", tmp_path / "absent" / "report.html"):
        assert cli(*words, place)[0] == 2


@torch.no_grad()
def test_the_attention_shown_is_the_lms_own(lm):
    model, rows = untrained(lm, as_text=True)
    source, target = model.encode_rows(rows[1:2]), [10, 11, 12]
    plain = AutoModelForCausalLM.from_pretrained(lm, attn_implementation="eager")
    layers = torch.cat(plain(torch.tensor([source.ids[0] + target[:-1]]), output_attentions=True).attentions)
    shares = layers[:, :, -3:, : len(source.bodies[0])]
    expected = (shares / shares.sum(-1, keepdim=True)).mean(1).sum(0)
    torch.testing.assert_close(model.method.attention(source, Targets([target], [0])), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_with_a_memory_has_a_picture(lm, method):
    model, rows = untrained(lm, method)
    picture = attention_picture(model, rows[1], "one two", "name")
    assert (
        picture is None
        if method in ("prefix", "multi-input")
        else ">dog</text>" in picture and ">two</text>" in picture
    )


def test_the_picture_says_when_it_shows_only_a_texts_start(lm):
    model, rows = untrained(lm)
    short, long = (attention_picture(model, rows[1], "one two " * count, "name") for count in (2, 30))
    assert "words of the text are shown" in long and "Only" not in short


def test_a_chart_leaves_out_points_and_lines_that_are_not_finite():
    chart = line_chart({"kept": [(1, 2.0), (2, math.inf)], "gone": [(1, math.nan)]}, "step", log_x=True)
    assert [name for name, _, _ in chart["legend"]] == ["kept"]
    assert line_chart({"gone": [(1, math.nan)], "empty": []}, "step") is None
