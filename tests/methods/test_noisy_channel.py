import itertools

import pytest
import torch
from enumeration import END, LONGEST, STRINGS, searched, total
from support import COLOURS, MIXED_INPUTS, assert_equal, full_pass, lm_alone, overfit, prepare, untrained

from graftlm.config.settings import Decoding
from graftlm.search.interface import Targets

pytestmark = pytest.mark.slow

WEIGHTS = {"channel_weight": 0.8, "lm_weight": 0.4, "length_weight": 0.6}
WORDS = [{"note": note, "text": text} for note, text in (("cat", "one two"), ("dog", "three"), ("sky up", "four five"))]
FORMULAS = {
    "rerank": lambda direct, judged, length, size: (direct + judged) / length**0.6,
    "online": lambda direct, judged, length, size: (direct / length + judged / size) / length**0.6,
    "latent": lambda direct, judged, length, size: direct + judged + 0.6 * length,
}


@pytest.mark.parametrize(
    ("search", "columns"), [("rerank", MIXED_INPUTS), ("online", ["size:label"]), ("latent", MIXED_INPUTS)]
)
@torch.no_grad()
def test_an_unpruned_search_finds_the_best_strings_by_its_score(lm, search, columns):
    model, rows = untrained(lm, "noisy-channel", search=search, input=columns, candidates=64, **WEIGHTS)
    rows, channel = rows[:2], model.double().method.channel
    found = searched(model, rows, Decoding(beams=31, n=3, max_new_tokens=LONGEST))
    priors = [total(lm_alone(lm, model, [list(ids)])[0], ids) for ids in STRINGS]
    for row, best in zip(rows, found, strict=True):
        source, scores = model.encode_rows([row]), {}
        for ids, direct, prior in zip(STRINGS, full_pass(model, [row] * len(STRINGS), STRINGS), priors, strict=True):
            likelihood = channel(source, Targets([ids if ids[-1] == END else (*ids, END)], [0])).item()
            judged = 0.8 * likelihood + 0.4 * prior
            scores[ids] = FORMULAS[search](total(direct, ids), judged, len(ids), channel.sizes(source)[0])
        assert best == sorted(scores, key=scores.get, reverse=True)[:3]


@torch.no_grad()
def test_the_forward_sum_is_the_sum_over_all_alignments(lm):
    model, _ = untrained(lm, "noisy-channel:latent")
    channel, source, text = model.double().method.channel, model.encode_rows([{"note": "a"}]), [10, 11, 12, END]
    ids, _, states = channel.source_states(channel.to_classes(source, [0]))
    emit, word = (table[0] for table in channel.tables(channel.text_states(torch.tensor([text]))[0], states, ids))
    emit = emit.sigmoid()
    emit[-1] = 1
    paths, moves = 0, 0
    for alignment in itertools.combinations_with_replacement(range(len(text)), ids.shape[1]):
        steps = enumerate(itertools.pairwise((0, *alignment)))
        weight = torch.stack([(1 - emit[start:end, i]).prod() * emit[end, i] for i, (start, end) in steps]).prod()
        paths, moves = paths + weight * word[alignment, range(len(alignment))].sum().exp(), moves + weight
    assert_equal(moves.item(), 1.0)
    assert_equal(channel(source, Targets([[10, END], text], [0, 0]))[1], paths.log())

    prefixes, first = channel.prefix_scorer(source, END), torch.tensor([0])
    for token in text:
        cells = prefixes.extend(first, torch.tensor([token]))
        prefixes.keep(first[None])
    assert_equal(cells[0, -1], paths.log())


@torch.no_grad()
def test_the_latent_channels_words_are_a_distribution(lm):
    model, _ = untrained(lm, "noisy-channel:latent")
    channel = model.double().method.channel
    text, states = channel.text_states(torch.tensor([[10, 11]]))[0], channel.source_states([[2, 3]])[2]
    words = [channel.tables(text, states, torch.full((1, 2), word))[1] for word in range(channel.class_count)]
    assert_equal(torch.stack(words).exp().sum(0), torch.ones(1, 2, 2))


@pytest.mark.parametrize(
    ("search", "kind", "name"),
    [("rerank", "text", "Seq2Seq"), ("latent", "text", "Latent"), ("online", "label", "LabelChannel")],
)
def test_the_channel_learns_which_source_a_text_has(lm, search, kind, name):
    model = overfit(WORDS * 3, lm, "noisy-channel", steps=30, search=search, input=f"note:{kind}")._model
    assert type(model.method.channel).__name__ == name
    texts = [[*model.template.target(row["text"]), END] for row in WORDS]
    with torch.no_grad():
        source = model.encode_rows([{"note": row["note"]} for row in WORDS])
        scores = torch.stack([model.method.channel(source, Targets(texts, [example] * 3)) for example in range(3)])
    assert scores.argmax(1).tolist() == [0, 1, 2]


def test_rare_source_tokens_share_a_class(lm):
    model = prepare(WORDS, lm, "noisy-channel", channel_vocabulary=3, input="note:text")[0]
    classes = model.method.channel.to_classes(model.encode_rows([{"note": "green grass"}]), [0])[0]
    assert classes == [2, 3, 4, 1, 1, 1, 0]  # three common tokens, three rare ones and the end


def test_free_weights_are_tuned_on_validation_data_and_given_ones_stay(lm):
    free = {"channel_weight": None, "length_weight": None, "lm_weight": 0.25, "tuning_metric": "rouge1"}
    model = overfit(WORDS * 2, lm, "noisy-channel", valid=WORDS * 6, steps=14, candidates=8, input="note:text", **free)
    tuned = model._model.record["stages"][2]
    assert tuned["weights"]["lm_weight"] == 0.25
    assert list(tuned["weights"].values()) == model._model.method.weights.tolist()
    assert model.evaluate(WORDS, metric="rouge1")["metrics"]["rouge1"] == pytest.approx(tuned["score"])
    assert tuned["score"] > tuned["direct_score"]


@pytest.mark.parametrize("search", ["rerank", "latent"])
def test_samples_are_reranked_and_streams_join(lm, search):
    model = overfit(COLOURS, lm, "noisy-channel", search=search, steps=3)
    for settings in ({"temperature": 2.0, "seed": 1}, {}):
        assert "".join(model.stream(COLOURS[0], **settings)) == model.generate(COLOURS[0], **settings).text
    assert len(model.generate(COLOURS[0], n=6).candidates) == 6
