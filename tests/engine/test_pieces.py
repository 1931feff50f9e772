"""Rows that are longer than the LM's context, which it reads in pieces."""

import random
from itertools import pairwise

import pytest
import torch
from servers import generate as request
from servers import refusal, serving
from support import full_pass, overfit, prepare, runtime_of, slow_except, step_by_step, untrained
from test_runners import assert_same_texts, lively
from tiny_lms import HYBRIDS, THROUGH_THE_SEAM, WORDS, make_tokenizer, save_tiny_lm
from transformers import AutoModelForCausalLM

import graftlm
from graftlm.core.errors import DataError, ResourceError
from graftlm.engine.score import score_targets
from graftlm.facts.words import CELL_CHARACTERS
from graftlm.lm.dense import ACTIVATIONS
from graftlm.lm.pieces import Pieces
from graftlm.search.interface import Targets

WHOLE = 64


def document(sentences, seed=0):
    rng, known = random.Random(seed), WORDS.split()
    return " ".join(" ".join(rng.choices(known, k=rng.randint(2, 6))) + "." for _ in range(sentences))


ROWS = [{"size": "small", "note": document(90)}, {"note": "cat"}, {}, {"note": document(25, 1), "size": "large"}]


@pytest.mark.parametrize("seed", range(30))
def test_pieces_cover_the_row_in_order_within_the_positions_of_a_whole_one(seed):
    rng = random.Random(seed)
    start, whole = rng.randrange(50), rng.choice([1, 2, 5, 64, 4096])
    lines = range(start, start + max(whole, 2) + rng.choice([1, 2, 70, 30_000]))
    pieces = Pieces.of(lines, whole, lambda index: index % 11 == 0)
    assert start < pieces.head < pieces.tail <= lines.stop and lines.stop - pieces.shift == start + max(whole, 2)
    assert all(first.end == second.start for first, second in pairwise(pieces.parts))
    for part in pieces.parts:
        assert 0 < part.end - part.start <= max(1, whole / 3)
        assert pieces.head <= part.position <= pieces.tail - pieces.shift - (part.end - part.start)
    assert part.position + part.end - part.start == pieces.tail - pieces.shift
    assert whole < 4096 or all(part.end % 11 == 1 for part in pieces.parts)
    assert Pieces.of(range(start, start + whole), whole, bool) is None


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_equals_the_lm_under_a_mask_that_keeps_the_pieces_apart(tiny_lm, family):
    model, _ = untrained(tiny_lm(family), noisy=False, whole_tokens=WHOLE, as_text=True, prompt="Say one thing.")
    source, target = model.encode_rows(ROWS[:1]), [5, 6, 7, 8]
    [pieces], ids = source.pieces, source.ids[0] + target[:-1]
    assert len(ids) > model.lm.context
    positions, mask = torch.arange(len(ids)), torch.ones(len(ids), len(ids)).tril()
    positions[pieces.tail :] -= pieces.shift
    for start, end, position in pieces.parts:
        positions[start:end] += position - start
        mask[start:end, pieces.head : start] = 0
    plain = AutoModelForCausalLM.from_pretrained(tiny_lm(family), attn_implementation="sdpa")
    logits = plain(torch.tensor([ids]), attention_mask=mask.log()[None, None], position_ids=positions[None]).logits
    assert torch.allclose(full_pass(model, ROWS[:1], [target])[0], logits[0, -4:].log_softmax(-1), atol=1e-5)


@pytest.mark.parametrize("family", slow_except([*THROUGH_THE_SEAM, *HYBRIDS], "llama", "gpt2", "mistral"))
def test_every_runner_reads_them_alike_beside_short_rows_and_vectors(tiny_lm, family):
    model = lively(untrained(tiny_lm(family), whole_tokens=WHOLE, prompt="one two three " * 8)[0])
    targets = [[5, 6, 7]] * len(ROWS)
    together = full_pass(model, ROWS, targets)
    for row, batched, stepped in zip(ROWS, together, step_by_step(model, ROWS, targets), strict=True):
        assert torch.allclose(full_pass(model, [row], targets[:1])[0], batched, atol=1e-4)
        assert torch.allclose(stepped, batched, atol=1e-4)
    scores = score_targets(runtime_of(model, "auto"), ROWS, [[target] for target in targets])
    assert torch.allclose(torch.tensor(scores)[:, 0], torch.stack(together)[:, [0, 1, 2], targets[0]], atol=1e-4)
    assert_same_texts(model, "plain", "static", *["auto"] * (family in ACTIVATIONS), rows=ROWS, beams=2)


def test_short_cells_come_after_a_long_one_and_nothing_is_cut(lm):
    model, _ = untrained(lm, input=["size:label", "note:text"], whole_tokens=WHOLE)
    ids, is_cut = model.preprocessor.source(ROWS[0])
    assert model.template.tokenizer.decode(ids) == f"note: {ROWS[0]['note']}\nsize: small\ntext:" and not is_cut
    short = model.preprocessor.source({"size": "small", "note": "cat"})[0]
    assert model.template.tokenizer.decode(short) == "size: small\nnote: cat\ntext:"


def test_each_piece_is_read_after_the_instructions_that_follow_the_row(tmp_path):
    lm = str(save_tiny_lm(tmp_path, "llama", make_tokenizer(chat=True)))
    model, _ = untrained(lm, input=["note:text"], whole_tokens=WHOLE, prompt="one two", tune="none")
    long, short = (model.preprocessor.tokenize_row({"note": note}, "sky") for note in (ROWS[0]["note"], "cat"))
    pieces, decode = model.preprocessor.pieces(long), model.template.tokenizer.decode
    assert "one two\n\nsky\n\n" in decode(long.ids[: pieces.head]) and "one two" in decode(long.ids[pieces.tail :])
    assert decode(short.ids).count("one two") == 1 and model.preprocessor.pieces(short) is None
    template = model.template.instructed("sky")
    assert len(long.ids) - pieces.shift == model.preprocessor.whole(template) + template.overhead


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_flow_through_the_drawn_pieces_alone(lm, checkpointing):
    rows = [{"note": "cat " * 100 + "sky " * 100 + "cat " * 100, "text": "yes"}, {"note": "dog", "text": "one"}]
    model = prepare(rows, lm, input="note:text", whole_tokens=WHOLE, gradient_checkpointing=checkpointing)[0].train()
    row, table = model.preprocessor.tokenize_row({"note": rows[0]["note"]}), model.lm.model.get_input_embeddings()
    [sky], pieces = model.template.tokenizer.encode(" sky"), model.preprocessor.pieces(row)
    embedded, reached = [], []
    table.register_forward_hook(lambda _, ids, states: embedded.append((ids[0], torch.is_grad_enabled())))
    for seed in range(12):
        embedded.clear()
        row.pieces = pieces.learning(40, random.Random(seed))
        model(model.collate([row], Targets([[5, 6]], [0]))).sum().backward()
        assert [learns for _, learns in embedded].count(True) == 2 + 3  # The head, the tail and the text learn too.
        reached.append(any(learns and sky in ids for ids, learns in embedded))
    assert any(reached) and not all(reached)


@pytest.fixture(scope="module")
def finder(lm, tmp_path_factory):
    """It has learned to say whether a document has the word "猫", wherever that is."""
    rows = [{"note": hiding(seed), "text": "yes"} for seed in range(24)]
    rows += [{"note": document(40, seed), "text": "no"} for seed in range(24)]
    folder = tmp_path_factory.mktemp("finder") / "model"
    overfit(rows, lm, out=folder, whole_tokens=128, steps=80, batch_size=4, null_share=0, decoding={"beams": 1})
    return folder


def hiding(seed, sentences=40):
    parts = document(sentences, seed).split(". ")
    parts.insert(random.Random(seed).randrange(sentences), "猫猫猫")
    return ". ".join(parts)


@pytest.mark.slow
def test_training_teaches_a_fact_to_be_found_beyond_the_context(finder):
    model = graftlm.load(finder)
    rows = [{"note": each(seed)} for seed in range(100, 110) for each in (hiding, lambda seed: document(40, seed))]
    assert [result.text for result in model.generate(rows)] == ["yes", "no"] * 10
    assert all("too long" not in each.message for each in model.generate(rows[:1], check=True)[0].problems)


@pytest.fixture(scope="module")
def of_long_rows(lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "long"
    rows = [{"note": document(90, seed), "text": "yes"} for seed in range(2)]
    overfit(rows, lm, out=folder, input="note:text", steps=1, decoding={"beams": 1, "max_new_tokens": 2})
    return folder


def test_the_server_takes_a_long_row_whole(of_long_rows):
    row = {"note": document(200)}
    with serving(of_long_rows) as client:
        answer = request(client, "long", row)
        assert answer["text"] == graftlm.load(of_long_rows).generate(row).text and not answer.get("warnings")
        huge = {"inputs": {"note": "a" * (CELL_CHARACTERS + 1)}}
        assert "the limit is 1,000,000" in refusal(client.post("/v1/generate", json=huge))[1]
    with serving(of_long_rows, max_characters=500) as client:
        assert "the limit is 500" in refusal(client.post("/v1/generate", json={"inputs": row}))[1]


def test_a_cell_beyond_the_limit_is_refused_by_its_place(lm, of_long_rows):
    rows = [{"note": "cat", "text": "yes"}, {"note": "a " * CELL_CHARACTERS + "a", "text": "no"}]
    with pytest.raises(DataError, match=r"row 2.*'note'.*the limit is 1,000,000.*--max-source-tokens"):
        overfit(rows, lm, input="note:text")
    with pytest.raises(DataError, match=r"row 2.*'note'.*the limit is 1,000,000"):
        graftlm.load(of_long_rows).generate(rows)
    model = overfit(rows, lm, input="note:text", steps=1, max_source_tokens=600)
    ids, is_cut = model._model.preprocessor.source({"note": rows[1]["note"]})
    assert is_cut and model._model.lm.context < len(ids) < 620


def test_a_row_whose_slots_cannot_fit_is_refused_before_any_is_read(of_long_rows, monkeypatch):
    model = graftlm.load(of_long_rows)
    monkeypatch.setattr("graftlm.engine.budget.room_for", lambda *_: 1000)
    with pytest.raises(ResourceError, match=r"row 2: its [\d,]+ tokens need"):
        model.generate([{"note": "cat"}, {"note": document(200)}])
