"""A program that was written against the last release must keep working, and get the same results."""

import json

import pytest
from released import pins

BEHAVIOUR = [json.loads(line) for line in (pins.HERE / "behaviour.jsonl").read_text("utf-8").splitlines()]
CASES = [("psa", "auto"), ("prefix-lora", "auto")]
CASES += [pytest.param("psa", path, marks=pytest.mark.slow) for path in ("plain", "static")]
CASES += [pytest.param(name, "auto", marks=pytest.mark.slow) for name in pins.MODELS if (name, "auto") not in CASES]


def test_no_released_name_argument_flag_key_or_route_is_gone(tmp_path):
    released = (pins.HERE / "surface.txt").read_text("utf-8").splitlines()
    assert len(released) > 500
    assert sorted(set(released) - set(pins.surface(tmp_path))) == []


@pytest.mark.parametrize(("name", "engine"), CASES)
def test_a_stored_model_gives_the_released_texts_and_scores(name, engine):
    labels, numbers = zip(*pins.behaviour(name, engine), strict=True)
    assert list(labels) == [label for model, label, _ in BEHAVIOUR if model == name]
    expected = [number for model, _, number in BEHAVIOUR if model == name]
    assert list(numbers) == pytest.approx(expected, rel=2e-3, abs=2e-3)
