"""No model that graftlm loads may fetch code from the Hub."""

import json
import shutil

import pytest
from media_samples import noise
from support import COLOURS, overfit
from transformers import PreTrainedModel, modeling_utils


@pytest.fixture
def kernelized(monkeypatch):
    """The models for which transformers would look for kernels. On a GPU, it downloads and runs them."""
    models = []
    monkeypatch.setattr(modeling_utils, "kernelize", lambda model, **_: models.append(model), raising=False)
    return models


@pytest.mark.parametrize("tune", ["full", "lora"])
def test_training_looks_for_no_kernel(lm, tiny_encoder, kernelized, tune):
    rows = [row | {"photo": noise(index)} for index, row in enumerate(COLOURS[:2])]
    columns = {"photo": {"model": tiny_encoder("dinov2"), "tune": True}}
    model = overfit(rows, lm, steps=1, tune=tune, input=["colour", "photo:image"], columns=columns)._model
    pretrained = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    assert len(pretrained) >= 2
    assert not kernelized
    assert not any(module.use_kernels for module in pretrained)


def test_a_kernel_that_a_config_names_is_ignored(lm, tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder("bert"), tmp_path / "bert")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    model = overfit(COLOURS, lm, steps=1, input="colour:text", columns={"colour": {"model": str(folder), "tune": True}})
    encoder = next(module for module in model._model.columns.modules() if isinstance(module, PreTrainedModel))
    assert encoder.config._attn_implementation == "sdpa"
