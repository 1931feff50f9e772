"""Small tools that several test files share."""

import csv
from functools import cache
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

import graftlm
from graftlm.config.settings import Running
from graftlm.engine.backend import Runtime
from graftlm.search.interface import Targets
from graftlm.training.dataset import read_dataset
from graftlm.training.objectives.cross_entropy import CrossEntropy
from graftlm.training.plan import build, make_plan
from graftlm.training.prepare.base import TrainingSet
from graftlm.training.settings import parse_settings

EXACT = {"precision": "float32", "device": "cpu"}
SMALL_SCRATCH = {"width": 32, "heads": 2, "layers": 1, "dropout": 0.0}
SMALL_CHANNEL = SMALL_SCRATCH | {"candidates": 4, "proposals": 3}
METHODS = {
    "psa": {},
    "prefix": {},
    "context-attn": {"encoder_layers": 1, "encoder_dropout": 0.0},
    "multi-input": {},
    "repr": {"layers": 1, "dropout": 0.0},
    "transformer": SMALL_SCRATCH,
    "simple-fusion": SMALL_SCRATCH,
    "shallow-fusion": SMALL_SCRATCH | {"lm_weight": 0.3},
    "deep-fusion": SMALL_SCRATCH,
    "cold-fusion": SMALL_SCRATCH,
    "noisy-channel": SMALL_CHANNEL | {"channel_weight": 0.5, "lm_weight": 0.05, "length_weight": 0.5},
    "zero-shot": {},
}
TRAINED = [method for method in METHODS if method != "zero-shot"]
# Settings that change how a method computes. Wherever these tools take a method, they take one of these too.
VARIANTS = {
    "psa:new-encoder": {"text_encoder": "new", "encoder_layers": 1, "encoder_dropout": 0.0},
    "psa:copy": {"copy_head": True},
    "psa:bottom-up": {"bottom_up": True},
    "prefix:segments": {"segments": True},
    "context-attn:reference": {"wiring": "reference"},
    "context-attn:lm-copy": {"text_encoder": "lm", "copy_head": True, "encoder_layers": 4, "encoder_dropout": 0.1},
    "repr:copy": {"copy_head": True},
    "transformer:copy": {"copy_head": True, "share_embeddings": False},
    "transformer:tgt-elmo": {"target_lm": "elmo"},
    "transformer:tgt-ft": {"target_lm": "ft"},
    "simple-fusion:postnorm": {"combine": "postnorm"},
    "simple-fusion:mlp": {"combine": "mlp"},
    "noisy-channel:online": {"search": "online"},
    "noisy-channel:latent": {"search": "latent"},
}
COLOURS = [{"colour": colour, "text": text} for colour, text in (("red", "apple"), ("blue", "sky"))] * 8
# A text and a label, so that both sorts of slot take part; the texts have about 1, 7 and 30 tokens.
MIXED = [
    {"note": "cat", "size": "small", "text": "one two three"},
    {"note": "the dog is high up the sky", "size": "large", "text": "yes"},
    {"note": " ".join(["one two three four five six"] * 5), "size": "", "text": "a red apple is a small apple"},
]
MIXED_INPUTS = ["note:text", "size:label"]


def slow_except(cases, *quick):
    """Leaves only some cases of a large matrix in the quick tier. `quick` names each by its first value."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert set(quick) <= {row[0] for row in rows}
    return [pytest.param(*row, marks=() if row[0] in quick else pytest.mark.slow) for row in rows]


def settings_of(variant):
    method = variant.split(":")[0]
    return EXACT | {"method": method} | METHODS[method] | VARIANTS.get(variant, {})


def train(rows, lm, method="psa", target="text", **settings):
    """Trains as a user would, with the presets of the default LM: LoRA, validation, grounding and closing scores.

    Only the budget differs, so that a tiny random LM learns a toy task in a second or two. It computes in float32 on
    the CPU, so that every machine gets the same model.
    """
    budget = {"lr": 2e-2} | ({} if "epochs" in settings else {"steps": 30})
    with patch("graftlm.training.plan.presets.TINY", 0):
        return graftlm.train(rows, target, lm=lm, **(settings_of(method) | budget | {"quiet": True} | settings))


def overfit(rows, lm, method="psa", target="text", **settings):
    """For a test that needs a model which knows its rows by heart. Every weight trains, and nothing is held out."""
    budget = {} if "epochs" in settings else {"steps": 60}
    toy = {"lr": 5e-3, "valid_share": 0, "quiet": True, "validate_every": 1000, "summary_rows": 0, **budget}
    return graftlm.train(rows, target, lm=lm, **(settings_of(method) | toy | settings))


def prepare(rows, lm, method="psa", target="text", **settings):
    """An untrained model, its plan and its settings. However few the texts are, the plan is to train on them."""
    merged = settings_of(method) | {"lm": lm, "target": target, "valid_share": 0} | settings
    chosen, options = parse_settings(merged)
    dataset = read_dataset(rows, None, chosen)
    plan = make_plan(dataset, chosen, options, must_train=True)
    torch.manual_seed(0)
    return build(plan), plan, chosen


def objective_of(model, plan, stage=0, kind=CrossEntropy):
    return kind(model, model.method_spec.stages[stage], plan, TrainingSet.of(plan))


def untrained(lm, method="psa", noisy=True, **settings):
    """A model of MIXED, and the rows' inputs. If `noisy`, the new weights that start at zero already matter."""
    loud = {"source_offset": 0.0} if method.startswith("psa") else {}
    model, plan, _ = prepare(MIXED, lm, method, **({"input": MIXED_INPUTS} | loud | settings))
    for weight in model.adapter_state_dict().values() if noisy else ():
        if weight.requires_grad and weight.dim() > 1 and not weight.any():
            weight.data.normal_(std=0.1)
    return model, [item.example.inputs for item in plan.train]


def runtime_of(model, engine="plain"):
    return Runtime.of(model, Running(engine=engine))


@torch.no_grad()
def full_pass(model, rows, targets, decoder=None):
    """Each target's log-probabilities [T, V], from one pass with no cache."""
    prediction = (decoder or model.method).predict(model.encode_rows(rows), Targets(targets, range(len(rows))))
    return prediction.head(*prediction.features).log_softmax(-1).split([len(target) for target in targets])


@torch.no_grad()
def step_by_step(model, rows, targets):
    """The same from the cache. The targets are of one length."""
    state = model.method.start(model.encode_rows(rows), len(targets[0]))
    steps = [state.logprobs]
    for tokens in torch.tensor(targets).T[:-1]:
        state.step(tokens)
        steps.append(state.logprobs)
    return torch.stack(steps, 1).unbind()


@torch.no_grad()
def lm_alone(folder, model, targets):
    """The unmodified LM's log-probabilities [N, T, V] for the targets, after the model's cue and no input."""
    cue = model.encode_rows([{}]).ids[0]
    logits = _plain_lm(folder)(torch.tensor([cue + ids[:-1] for ids in targets]), use_cache=False).logits
    return logits[:, len(cue) - 1 :].log_softmax(-1)


@cache
def _plain_lm(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def random_targets(count, length):
    return torch.randint(4, 100, (count, length), generator=torch.Generator().manual_seed(1)).tolist()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5, check_dtype=False)


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
