import codecs
import itertools
from types import SimpleNamespace

import pytest
from support import COLOURS, overfit, prepare, train, write_csv

from graftlm import GraftError
from graftlm.research import back_translation
from graftlm.research.back_translation import format_inputs, parse_inputs
from graftlm.training.loop.trainer import Trainer

pytestmark = pytest.mark.slow

EOS = 0
TEXTS = [" ".join(pair) for pair in itertools.permutations(["one", "two", "three", "four"], 2)]


def cipher(text):
    return codecs.encode(text, "rot13")


PAIRS = [{"note": cipher(text), "text": text} for text in TEXTS[:3]]


@pytest.fixture
def watched(monkeypatch):
    """Both directions' models write the cipher. It gives the rows of each training stage, and the searches."""
    seen = SimpleNamespace(plans=[], searches=[])

    def generate(runtime, rows, decoding):
        seen.searches.append((runtime.model.spec.target, decoding.beams, decoding.temperature))
        return [SimpleNamespace(text=cipher(*row.values())) for row in rows]

    monkeypatch.setattr(back_translation, "generate", generate)
    monkeypatch.setattr(Trainer, "fit", lambda trainer, _: seen.plans.append(trainer.objective.data))
    return seen


def training_rows(plan):
    """Each row's lines, its target and whether it has the tag."""
    preprocessor = plan.train.preprocessor
    text, end = preprocessor.template.text, preprocessor.template.cue_length
    sources = [preprocessor.source(item.example.inputs)[0][:-end] for item in plan.train]
    return [
        (text(ids).strip(), text(item.targets[0]), ids[0] == EOS) for ids, item in zip(sources, plan.train, strict=True)
    ]


@pytest.mark.parametrize("tag", [True, False])
def test_with_a_cipher_the_synthetic_pairs_are_true_and_only_they_are_tagged(lm, watched, tag):
    overfit(PAIRS, lm, input="note:text", unpaired=TEXTS[3:], unpaired_tag=tag)
    reverse, forward = map(training_rows, watched.plans)
    assert reverse == [(f"text: {text}", cipher(text), False) for text in TEXTS[:3]]
    real, synthetic = (
        [(f"note: {cipher(t)}", t, tagged) for t in texts] for texts, tagged in ((TEXTS[:3], False), (TEXTS[3:], tag))
    )
    assert forward == real * 3 + synthetic
    assert watched.searches == [("note", 4, 0)]


def test_each_direction_writes_for_the_other_in_later_rounds(lm, watched):
    unpaired = [{"text": TEXTS[3]}, {"note": cipher(TEXTS[4])}]
    overfit(PAIRS, lm, input="note:text", unpaired=unpaired, unpaired_rounds=2, unpaired_search="sample")
    assert watched.searches == [("note", 1, 1), ("text", 1, 1), ("note", 1, 1)]
    assert [len(plan.train) for plan in watched.plans] == [3, 4, 4, 4]
    assert training_rows(watched.plans[2])[-1] == (f"text: {TEXTS[4]}", cipher(TEXTS[4]), True)


def test_validation_texts_are_never_back_translated(lm, watched, capsys):
    valid = [{"note": "x", "text": TEXTS[4]}]
    overfit(PAIRS, lm, input="note:text", valid=valid, unpaired=TEXTS[3:5], quiet=False)
    assert [target for _, target, _ in training_rows(watched.plans[1])] == TEXTS[:4]
    assert "left out 1 text(s) that validation rows have too" in capsys.readouterr().err


def test_several_inputs_are_written_as_lines_and_checked(lm):
    rows = [{"a: b": "x\ny", "size": "small", "price": "1.50", "text": "t"}]
    model, plan, _ = prepare(rows, lm, input=["a: b:text", "size:label", "price:number"])
    inputs = plan.train[0].example.inputs
    assert parse_inputs(model.columns, format_inputs(model.columns, inputs)) == inputs
    assert parse_inputs(model.columns, "size:\nprice: 2") == {"price": "2"}
    for text in ("size: huge", "price: low", "small", ""):
        with pytest.raises(ValueError, match=r"none of the labels|not a number|names no input"):
            parse_inputs(model.columns, text)


def test_unusable_inputs_are_counted(lm, watched, capsys):
    rows = [{"size": "fxl", "text": "sky"}]
    overfit(rows, lm, input="size:label", unpaired=["sky", "cat"])
    assert "Left out 1 of 2 unpaired texts" in capsys.readouterr().err
    with pytest.raises(GraftError, match="wrote no usable inputs; the first is 'png'"):
        overfit(rows, lm, input="size:label", unpaired=["cat"])


@pytest.mark.parametrize("method", ["psa", "deep-fusion"])
def test_a_method_of_one_stage_or_of_two_back_translates(lm, method):
    model = train(COLOURS, lm, method, unpaired=["apple", "sky"], valid_share=0, summary_rows=0, decoding={"beams": 1})
    assert model._model.record["stages"][0]["back_translated"] == 2
    assert [result.text for result in model.generate(COLOURS[:2])] == ["apple", "sky"]


def test_the_command_takes_a_file_of_lines(lm, cli, watched, tmp_path):
    (tmp_path / "more.txt").write_bytes('\ufeffone, "two"\r\n\r\nthree\r\n'.encode())
    words = ["train", write_csv(tmp_path / "pairs.csv", PAIRS), "--target", "text", "--lm", lm, "--input", "note:text"]
    assert cli(*words, "--out", tmp_path / "model", "--unpaired", tmp_path / "more.txt")[0] == 0
    assert [target for _, target, _ in training_rows(watched.plans[1])[3:]] == ['one, "two"', "three"]
