"""Collating does all of a batch's work on the host, so that the step is left with none."""

from unittest import mock

import numpy as np
import pytest
import torch
from media_samples import noise, sound_bytes, tone
from support import METHODS, VARIANTS, prepare, random_targets, slow_except, untrained
from transformers import PreTrainedTokenizerBase

import graftlm
from graftlm.encoders.backbone import FeatureCache
from graftlm.encoders.base import encoders
from graftlm.lm.tokenizer import Tokenizer
from graftlm.media.arrays import Array
from graftlm.media.pictures import Picture
from graftlm.media.sounds import Sound
from graftlm.methods.base import Train
from graftlm.search.interface import Targets

HOST_WORK = [(Tokenizer, "encode"), (Tokenizer, "token_texts"), (PreTrainedTokenizerBase, "__call__")]
HOST_WORK += [(FeatureCache, "get"), (Picture, "load"), (Sound, "load"), (Array, "load")]


def assert_the_step_does_no_host_work(model, rows, monkeypatch):
    batch = model.collate(rows, Targets(random_targets(len(rows), 3), range(len(rows)))).to(model.device)
    for owner, name in HOST_WORK:
        monkeypatch.setattr(owner, name, mock.Mock(side_effect=AssertionError(f"{owner.__name__}.{name} was called")))
    for part in {"", *(stage.part for stage in model.method_spec.stages if isinstance(stage, Train))}:
        assert model(batch, part).isfinite().tolist() == [True] * 3 * len(rows)


# The other variants only wire their layers differently.
READING_TOKENS = [name for name in VARIANTS if name.endswith(("copy", "bottom-up", "segments", "elmo", "encoder"))]


@pytest.mark.parametrize("method", slow_except([*METHODS, *READING_TOKENS], "psa", "prefix", "psa:copy"))
def test_no_method_tokenizes_in_the_step(lm, method, monkeypatch):
    model, rows = untrained(lm, method)
    assert_the_step_does_no_host_work(model, [*map(dict, rows), {}], monkeypatch)


@pytest.mark.parametrize("tune", [False, True])
def test_no_kind_reads_a_file_in_the_step(lm, tiny_encoder, tune, monkeypatch):
    row = {"text": "a cat", "label": "red", "number": 1.5, "image": noise(), "audio": sound_bytes(tone(0.1))}
    row |= {"vector": np.ones(3), "series": np.ones((9, 2))}
    families = {"text": "bert", "image": "dinov2", "audio": "whisper"}
    kinds = {kind: {"model": tiny_encoder(family), "tune": tune} for kind, family in families.items()}
    model, plan, _ = prepare([row | {"out": "yes"}], lm, target="out", input={name: name for name in row}, kinds=kinds)
    assert_the_step_does_no_host_work(model, [plan.train[0].example.inputs] * 2, monkeypatch)


def test_a_users_encoder_gets_its_values_as_they_were_parsed(lm, monkeypatch):
    class Echo(graftlm.Encoder):
        def parse(self, cell, origin):
            return torch.tensor([len(cell)])

        def forward(self, values):
            received.append(values)
            return torch.zeros(len(values), 32)

    received = []
    monkeypatch.setitem(encoders.items, "echo", Echo)
    model, plan, _ = prepare([{"x": "abc", "text": "yes"}], lm, input="x:echo")
    row = plan.train[0].example.inputs
    model.encode(model.collate([row, {}, row]).to(torch.device("meta")))
    assert type(received[-1]) is list
    assert [value is row["x"] for value in received[-1]] == [True, True]
