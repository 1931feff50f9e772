"""A preparation or an objective is one registration, and a resumed run repeats no preparation."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch
from shops import INVENTED, shop_rows
from support import COLOURS, MIXED, assert_equal, objective_of, prepare, train

from graftlm import GraftError
from graftlm.search.interface import Targets
from graftlm.training.loop.step import TrainStep
from graftlm.training.loop.trainer import Trainer
from graftlm.training.objectives.base import Objective, Sample, objectives
from graftlm.training.prepare.base import Examples, preparation, preparations


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    for registry in (preparations, objectives):
        monkeypatch.setattr(registry, "items", dict(registry.all()))


def interrupted(monkeypatch, stage, *arguments, **settings):
    """Fails at the start of a training stage, which counts from 0."""
    fit, calls = Trainer.fit, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "fit", lambda *args: 1 / (stage - next(calls)) and fit(*args))
        train(*arguments, **settings)


def test_a_new_preparation_is_trained_on_and_its_result_is_stored(lm, tmp_path, monkeypatch):
    calls = []

    @preparation("teacher", order=10, applies=lambda examples, context: True)
    def write_texts(examples, context):
        calls.append(1)
        return Examples([replace(each, references=[each.inputs["colour"]]) for each in examples.train])

    rows = [row | {"vector": [float(index), 1.0]} for index, row in enumerate(COLOURS)]  # JSON cannot hold an array.
    settings = {"valid_share": 0, "summary_rows": 0, "validate_every": 30}
    interrupted(monkeypatch, 0, rows, lm, out=tmp_path, **settings)
    model = train(rows, lm, out=tmp_path, resume=True, **settings)
    assert [result.text for result in model.generate(rows[:2])] == ["red", "blue"] and calls == [1]


def test_a_resumed_run_asks_the_judge_nothing_again(lm, judge, tmp_path, monkeypatch):
    monkeypatch.setattr("graftlm.training.prepare.self_teaching.ROWS", 2)
    rows = [row | {"text": f"{row['text']} {INVENTED}"} if i % 5 == 0 else row for i, row in enumerate(shop_rows())]
    settings = {"steps": 2, "teach": True, "summary_rows": 0, "decoding": {"max_new_tokens": 4}}
    whole = train(rows, lm, **settings)._model
    interrupted(monkeypatch, 1, rows, lm, out=tmp_path, **settings)
    assert any(INVENTED in pair for pair in judge.asked)
    judge.asked.clear()
    resumed = train(rows, lm, out=tmp_path, resume=True, **settings)._model
    assert not judge.asked and resumed.record["stages"] == whole.record["stages"]
    assert_equal(resumed.state_dict(), whole.state_dict())
    assert rows[0]["name"] not in str(resumed.record)


@dataclass(frozen=True)
class Pair(Sample):
    texts: tuple[list[int], list[int]]  # The chosen and the rejected one.


class Preference(Objective):
    """A row's own text is preferred to that of another row."""

    def pair(self, item):
        rejected = next(other.targets[0] for other in self.data.train if other.targets != item.targets)
        return Pair(
            item.example.inputs, item.source_length + len(item.targets[0] + rejected), (item.targets[0], rejected)
        )

    def draw(self, index, rng):
        return self.pair(self.data.train.locate(index)[0])

    def collate(self, samples):
        texts = [text for pair in samples for text in pair.texts]
        return self.model.collate(
            [pair.inputs for pair in samples], Targets(texts, [i // 2 for i in range(len(texts))])
        )

    def losses(self, batch):
        sums = torch.stack([part.sum() for part in self.model(batch).split(list(map(len, batch.targets.ids)))])
        return -torch.nn.functional.logsigmoid(sums[::2] - sums[1::2])

    @torch.no_grad()
    def validate(self, rows):
        losses = self.losses(self.collate(list(map(self.pair, self.data.valid[:rows]))))
        return {"valid_loss": losses.mean().item(), "accuracy": (losses < 0.69).float().mean().item()}


@pytest.mark.parametrize("named", [True, False])
def test_a_new_objective_is_chosen_trains_and_validates(lm, named, monkeypatch):
    objectives.register("preference")(Preference)
    monkeypatch.setattr(Preference, "applies", lambda plan: not named)
    model = train(COLOURS, lm, valid=COLOURS[:2], steps=10, summary_rows=0, objective="preference" if named else None)
    last = model._model.record["stages"][0]["history"][-1]
    assert last["accuracy"] == 1 and last["valid_loss"] < 0.1
    assert model.score(COLOURS[0], "apple").logprob > model.score(COLOURS[0], "sky").logprob + 2


def test_an_unknown_objective_is_refused_before_any_weights_load(lm, monkeypatch):
    monkeypatch.setattr("graftlm.model.graft.load_lm", None)
    with pytest.raises(GraftError, match=r"Unknown objective 'dpo'.*cross-entropy"):
        train(COLOURS, lm, objective="dpo")


def test_a_new_objective_gives_the_same_gradients_however_its_batch_is_split(lm):
    found = []
    for tokens in (1, 1000):
        model, plan, _ = prepare(MIXED, lm, input="note:text", micro_batch_tokens=tokens)
        update = TrainStep(objective_of(model.double(), plan, kind=Preference))
        found.append((update.accumulate(next(update.objective.batches())), [each.grad for each in update.weights]))
    assert_equal(*found)
