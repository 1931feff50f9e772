"""A save or an export makes the LM's weights a few at a time, and from its files if the model does not hold them."""

import json
import shutil
import weakref
from unittest.mock import create_autospec

import gguf
import pytest
import torch
from media_samples import noise
from safetensors.torch import load_file, save_file
from support import COLOURS, prepare, runtime_of, slow_except
from tiny_lms import save_tiny_lm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

import graftlm
from graftlm.core.pretrained import Reference
from graftlm.lm import plain
from graftlm.storage.models import save_model

LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
HALF, TIED = {"dtype": torch.bfloat16}, {"tie_word_embeddings": True}
LOAD = Reference.load_model
PHOTOS = [{"photo": noise(seed, (32, 32)), "text": "apple"} for seed in range(2)]


def saved(folder, lm, rows=COLOURS, **settings):
    """The folder of a model whose LoRA matrices matter."""
    model = prepare(rows, lm, **{"tune": "lora", "as_text": True, "lora_rank": 2} | settings)[0]
    for weight in model.lm.added_weights().values():
        weight.data.normal_(std=0.1)
    save_model(model, folder, False, False)
    return folder


def in_shards(lm):
    model = AutoModelForCausalLM.from_pretrained(lm)
    (lm / "model.safetensors").rename(lm / "old")
    model.save_pretrained(lm, max_shard_size="20KB")


def rewritten(change, name="model.safetensors"):
    def rewrite(lm):
        tensors = change(load_file((lm / "model.safetensors").rename(lm / "old")))
        torch.save(tensors, lm / name) if name.endswith(".bin") else save_file(tensors, lm / name, {"format": "pt"})

    return rewrite


with_head_twice = rewritten(lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"].clone()})
with_another_head = rewritten(lambda old: old | {"lm_head.weight": -old["model.embed_tokens.weight"]})
without_prefix = rewritten(lambda old: {name.removeprefix("transformer."): old[name] for name in old})
pickled = rewritten(dict, "pytorch_model.bin")


def merged_in_memory(folder, out):
    """Merges LoRA into the whole LM in memory, and has transformers save it."""
    model = graftlm.load(folder, device="cpu", dtype="float32", engine="plain")._model.lm.model
    for path, module in reversed(list(model.named_modules())):
        if hasattr(module, "lora_A"):
            weight = getattr(module.base_layer, getattr(module, "parameter_name", "weight"))
            weight.data = weight.data + module.get_delta_weight("default").detach()
            model.set_submodule(path, module.base_layer)
    model.save_pretrained(out)
    return load_file(out / "model.safetensors")


def rounded(folder):
    return graftlm.load(folder, device="cpu", quantize="int8")


def lm_of(folder):
    return load_file(next(folder.glob("*/lm/model.safetensors")))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


CASES = [
    ("qwen3", HALF | TIED, with_head_twice),
    ("llama", HALF | {"rope_parameters": LLAMA3}, in_shards),
    ("qwen2", TIED, with_another_head),
    ("mistral", HALF | TIED, pickled),
    ("gpt2", {}, without_prefix),
    ("mixtral", HALF, None),
    ("gemma3", None, None),
]


@pytest.mark.parametrize(("family", "changes", "rewrite"), slow_except(CASES, "qwen3"))
def test_an_export_from_the_files_equals_one_from_memory(tiny_lm, tmp_path, cli, monkeypatch, family, changes, rewrite):
    lm = tiny_lm(family) if changes is None else save_tiny_lm(tmp_path / "lm", family, **changes)
    if rewrite:
        rewrite(lm)
    seeing = {"rows": PHOTOS, "input": ["photo:image"], "as_text": False} if changes is None else {}
    folder, formats = saved(tmp_path / "model", lm, **seeing), ["transformers", "gguf"][: 1 + (family != "mixtral")]
    model = graftlm.load(folder, device="cpu", dtype="float32", engine="plain")
    for format in formats:
        model.export(whole := tmp_path / f"whole-{format}", format=format)
        with monkeypatch.context() as patch:
            patch.setattr(plain, "PIECE", 100)
            patch.setattr(Reference, "load_model", load := create_autospec(LOAD, side_effect=LOAD))
            assert cli("export", folder, "--out", tmp_path / format, "--format", format)[0] == 0
        assert all(call.kwargs.get("device_map") == "meta" for call in load.mock_calls) == (rewrite is not pickled)
        for path in whole.iterdir():
            assert (tmp_path / format / path.name).read_bytes() == path.read_bytes(), path.name
    expected = merged_in_memory(folder, tmp_path / "expected")
    assert_same(load_file(tmp_path / "transformers" / "model.safetensors"), expected)


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of all tensors that have been computed with, and that are still alive."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in tree_leaves((arguments, result)):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.live.add(tensor.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in list(self.live)))
        return result


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    lm = save_tiny_lm(root / "lm", "llama", hidden_size=256, head_dim=64, intermediate_size=256, num_hidden_layers=8)
    return saved(root / "model", lm, lora_rank=1), (lm / "model.safetensors").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("format", ["transformers", "gguf", "graftlm"])
def test_the_command_never_holds_the_lm_whole(deep, cli, tmp_path, format):
    folder, size = deep
    with LiveBytes() as counted:
        assert cli("export", folder, "--out", tmp_path / "out", "--format", format)[0] == 0
    assert size / 100 < counted.peak < size / 4


@pytest.mark.slow
def test_a_loaded_model_is_not_held_twice(deep, tmp_path):
    folder, size = deep
    model = graftlm.load(folder, device="cpu", engine="plain")
    with LiveBytes() as counted:
        model.export(tmp_path / "out")
    assert size * 0.9 < counted.peak < size * 1.25


def test_a_rounded_model_saves_its_stored_weights_even_over_their_folder(tmp_path):
    lm = save_tiny_lm(tmp_path / "lm", "llama")
    model = rounded(folder := saved(tmp_path / "model", lm, tune="full"))
    expected = load_file(lm / "model.safetensors")
    for _ in range(2):
        model.save(folder, overwrite=True)
        assert_same(lm_of(folder), expected)
    model.export(tmp_path / "plain")
    assert_same(load_file(tmp_path / "plain" / "model.safetensors"), expected)


@pytest.mark.slow
def test_a_copy_keeps_the_published_type_and_needs_the_same_files(tmp_path):
    lm = save_tiny_lm(tmp_path / "lm", "llama", **HALF)
    model = rounded(saved(tmp_path / "model", lm))
    model.save(whole := tmp_path / "whole", self_contained=True)
    assert_same(lm_of(whole), load_file(lm / "model.safetensors"))
    assert json.loads(next(whole.glob("*/lm/config.json")).read_text())["dtype"] == "bfloat16"
    shutil.rmtree(lm)
    save_tiny_lm(lm, "llama")
    with pytest.raises(graftlm.GraftError, match="has changed or gone since it was loaded"):
        model.export(tmp_path / "plain")


def test_a_matrix_beyond_half_precision_stays_in_float32(tmp_path):
    model = prepare(COLOURS, save_tiny_lm(tmp_path / "lm", "llama"), as_text=True, tune="full")[0]
    model.lm.model.lm_head.weight.data[-1, -1] = -70_000
    graftlm.Generator(runtime_of(model)).export(tmp_path / "out", format="gguf")
    tensors = {each.name: each for each in gguf.GGUFReader(tmp_path / "out" / "model.gguf").tensors}
    assert (tensors["output.weight"].data.min(), tensors["token_embd.weight"].tensor_type.name) == (-70_000, "F16")
