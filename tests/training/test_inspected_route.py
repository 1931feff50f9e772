"""`inspect` names the route that `train` starts with, and shows that route's plan."""

import pytest
from shops import shop_rows

import graftlm
from graftlm.training.inspect.report import summarise
from graftlm.training.job import Job
from graftlm.training.plan import presets
from graftlm.training.routes import likely

TRUE = shop_rows(30)
INVENTING = [row | {"text": f"{row['name']} has parking for {row['seats']}."} for row in TRUE]


class Started(Exception):
    pass


@pytest.fixture
def offer(lm, judge, monkeypatch):
    def offering(large):
        offered = presets.Preset(instructed=True, lm=large), presets.Preset(lm=lm)
        monkeypatch.setattr(presets, "PRESETS", (*offered, *(each for each in presets.PRESETS if not each.lm)))

    def start(job, plan, own=None):
        raise Started(plan.spec.lm, plan.spec.tune)

    monkeypatch.setattr(likely, "FEWEST_TO_TUNE", 10)
    monkeypatch.setattr(presets, "TINY", 0)
    monkeypatch.setattr(Job, "prompted", start)
    return offering


@pytest.mark.parametrize(
    ("rows", "has_chat_lm", "settings", "first", "said"),
    [
        (TRUE, True, {}, ["small"], "The table can work: "),
        (INVENTING, True, {}, ["examples"], "The first route is a large LM with examples: the rows support only 0%"),
        (INVENTING, False, {}, [], "No other is tried, since no instruction-tuned LM"),
        (INVENTING, True, {"epochs": 1}, [], "The table cannot work this way"),
        ([row | {"text": ""} for row in TRUE], True, {"prompt": "Describe it."}, [], "untrained. No other is tried"),
    ],
)
def test_inspect_shows_the_plan_that_train_starts_with(offer, parrot, lm, rows, has_chat_lm, settings, first, said):
    offer(parrot("Do come and eat here!") if has_chat_lm else lm)
    report = graftlm.inspect(rows, "text", device="cpu", quiet=True, **settings)
    with pytest.raises(Started) as started:
        graftlm.train(rows, "text", device="cpu", quiet=True, **settings)
    assert (report["training"]["lm"], report["training"]["tune"]) == started.value.args
    assert report["route"]["order"][:1] == first and said in (shown := summarise(report))
    assert ("That is the first route alone" in shown) == bool(first)
