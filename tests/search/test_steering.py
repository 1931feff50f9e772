from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import generate, serving
from support import overfit

import graftlm

# Most texts leave the colour out, and some add a size, so the likeliest text does both or one of them.
TEXTS = ["the {} is small"] * 5 + ["the {} is {}"] * 2
ROWS = [
    {"animal": animal, "colour": colour, "text": text.format(animal, colour)}
    for animal in ("cat", "dog")
    for colour in ("red", "blue", "green")
    for text in TEXTS
]
INPUTS = [{key: row[key] for key in ("animal", "colour")} for row in ROWS[:: len(TEXTS)]]


@pytest.fixture(scope="module")
def folder(lm, tmp_path_factory):
    out = tmp_path_factory.mktemp("steered")
    overfit(ROWS, lm, out=out, steps=80, lr=1e-2, must_state=["animal", "colour"], null_share=0)
    return out


@pytest.mark.parametrize("engine", ["plain", "auto"])
def test_steering_states_what_the_likeliest_text_leaves_out(folder, engine):
    model = graftlm.load(folder, engine=engine)
    assert {result.text.split()[-1] for result in model.generate(INPUTS, steer=False)} == {"small"}
    assert [result.text for result in model.generate(INPUTS)] == [
        "the {animal} is {colour}".format(**r) for r in INPUTS
    ]


def test_a_steered_text_is_the_same_alone_in_a_batch_and_streamed(folder):
    model = graftlm.load(folder)
    for row, result in zip(INPUTS, model.generate(INPUTS), strict=True):
        assert model.generate(row).text == result.text == "".join(model.stream(row))
        assert result.logprob == pytest.approx(model.score(row, result.text).logprob, abs=1e-3)


def test_the_server_steers_each_request_for_its_own_row(folder):
    with serving(folder) as client, ThreadPoolExecutor(len(INPUTS)) as pool:
        texts = list(pool.map(lambda row: generate(client, folder.name, row)["text"], INPUTS))
    assert texts == ["the {animal} is {colour}".format(**row) for row in INPUTS]


def test_as_many_texts_come_as_were_asked_for(folder):
    assert len(graftlm.load(folder).generate(INPUTS[0], n=12).candidates) == 12


def test_only_beams_can_be_steered(folder, colours):
    model = graftlm.load(folder)
    assert model.generate(INPUTS[0], beams=1).text == "the cat is small"
    with pytest.raises(graftlm.GraftError, match="Only beam search"):
        model.generate(INPUTS[0], steer=True, temperature=0.7)
    assert graftlm.load(colours).generate({"colour": "red"}, steer=True).text == "apple"
