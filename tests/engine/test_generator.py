"""The Python object: generate, stream and score."""

import math

import pytest
import torch
from records import memorise
from support import COLOURS
from tiny_lms import save_tiny_lm
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import graftlm

TEXTS = {"cat": "猫🙂é ok", "dog": "a \ufffd b", "sky": "one two. three\nfour"}


@pytest.fixture(scope="module")
def model(lm):
    return memorise([{"word": word, "text": text} for word, text in TEXTS.items()], lm)


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("word", TEXTS)
def test_pieces_join_to_the_text_and_split_no_character(model, word, beams):
    pieces = list(model.stream({"word": word}, beams=beams))
    assert "".join(pieces) == model.generate({"word": word}, beams=beams).text == TEXTS[word]
    assert len(pieces) > 2 or beams > 1


@pytest.mark.parametrize(("stop", "text"), [("o. th", "one tw"), ("\n", "one two. three"), ("twice", TEXTS["sky"])])
def test_a_stop_string_may_span_tokens_and_is_left_out(model, stop, text):
    assert model.generate({"word": "sky"}, stop=stop, beams=1).text == text
    assert "".join(model.stream({"word": "sky"}, stop=stop, beams=1)) == text


def test_scoring_agrees_with_search(model):
    result = model.generate({"word": "sky"})
    true, other = model.score({"word": "sky"}, [TEXTS["sky"], TEXTS["dog"]])
    assert true.token_logprobs == pytest.approx(result.token_logprobs, abs=1e-5)
    assert result.logprob == pytest.approx(sum(result.token_logprobs))
    assert other.logprob < true.logprob - 5
    with pytest.raises(graftlm.GraftError, match="2 rows and 1 texts"):
        model.score([{"word": "sky"}] * 2, ["a"])


def test_a_seed_repeats_samples_and_rows_differ(model):
    def sample(rows, seed):
        results = model.generate(rows, temperature=3, n=3, seed=seed)
        return [[candidate.tokens for candidate in result.candidates] for result in results]

    first, second = sample([{"word": "cat"}] * 2, seed=1)
    assert first == sample([{"word": "cat"}], seed=1)[0]
    assert first != second
    assert first != sample([{"word": "cat"}], seed=2)[0]
    assert len({tuple(tokens) for tokens in first}) == 3


def test_results_line_up_with_rows_when_one_is_blank(colours, capsys):
    results = graftlm.load(colours).generate([{"colour": "blue"}, {"colour": None}, {"colour": "red"}])
    assert [results[0].text, results[2].text] == ["sky", "apple"]
    assert [result.row for result in results] == [0, 1, 2]
    assert "1 row(s) have no inputs" in capsys.readouterr().err


def test_an_unseen_label_works_with_a_warning(colours, capsys):
    results = graftlm.load(colours).generate([{"colour": "gren"}, {"colour": "blue"}])
    assert math.isfinite(results[0].logprob) and (results[1].row, results[1].text) == (1, "sky")
    assert "training never saw the label 'gren'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"color": "red"}, {}, "no column 'colour', but has 'color'"),
        ({}, {}, "no column 'colour'"),
        (COLOURS[0], {"beam": 2}, "Unknown setting 'beam'. Did you mean 'beams'"),
        (COLOURS[0], {"top_p": 2}, "'top_p' cannot be 2"),
    ],
)
def test_mistakes_are_named(colours, row, settings, message):
    with pytest.raises(graftlm.GraftError, match=message):
        graftlm.load(colours).generate(row, **settings)


def test_a_run_of_byte_tokens_streams_whole(tmp_path):
    """Llama's decoder shows the whole run as U+FFFD for as long as its last character is unfinished."""
    vocabulary = {token: i for i, token in enumerate(["</s>", *(f"<0x{byte:02X}>" for byte in range(256))])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    lm = save_tiny_lm(tmp_path, "llama", PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>"))
    assert list(memorise([{"a": "b", "text": "猫🙂é"}], lm, steps=30).stream({"a": "b"}, beams=1)) == ["猫", "🙂", "é"]


def test_a_frames_row_is_a_row_and_candidates_know_their_row(colours):
    model, frame = graftlm.load(colours), pytest.importorskip("pandas").DataFrame(COLOURS[:2])
    assert model.generate(frame.iloc[1]).text == "sky"
    assert [[candidate.row for candidate in result.candidates] for result in model.generate(frame, n=2)] == [
        [0, 0],
        [1, 1],
    ]


def test_what_the_model_does_not_read_or_cannot_fill_is_said(colours, capsys):
    graftlm.load(colours).generate([{"colour": "red", "about": "a"}], only_missing=True)
    log = capsys.readouterr().err
    assert "does not read 'about'" in log
    assert "every row counts as missing" in log


def test_a_full_device_gets_advice(colours, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    model = graftlm.load(colours)
    monkeypatch.setattr("graftlm.engine.engine.RunningBatch.step", full)
    with pytest.raises(graftlm.GraftError, match=r"out of memory\. Lower --beams"):
        model.generate(COLOURS[0])
