"""Rounded matrices against their plain twin, and the cache that keeps them."""

import os
import re

import pytest
import scipy.linalg
import torch
from safetensors.torch import save_file
from support import COLOURS, slow_except, train
from tiny_lms import save_tiny_lm
from torch.nn import functional
from transformers import AutoModelForCausalLM

import graftlm
from graftlm.core.pretrained import Reference
from graftlm.kernel import build, library
from graftlm.lm.probe import load_lm
from graftlm.lm.rounded import weights
from graftlm.lm.rounded.linear import RoundedLinear
from graftlm.lm.rounded.matrix import RoundedMatrix, input_sizes
from graftlm.lm.tokenizer import Tokenizer

VARIANTS = library.usable_variants()
BEST = library.load(VARIANTS[0])
LEVELS = re.search(r"LEVELS\[16\] = \{(.*?)\}", (build.SOURCES / "rounding.h").read_text())[1]


def twin(matrix, inputs, peak):
    """The product in float64, from the bytes as `rounding.h` describes them."""
    layout, size = matrix.layout, matrix.layout.group
    tiles = matrix.memory[layout.start_of(0) :].view(-(-layout.outputs // 16), layout.padded // size, -1, 16, 4)
    header = tiles.shape[2] - size * layout.bits // 32
    scales, lines = tiles[:, :, 0].contiguous().view(torch.float32)[..., 0], tiles[:, :, header:]
    if layout.bits == 4:
        codes = torch.stack([lines & 15, lines >> 4], 3).flatten(2, 3)
        words = tiles[:, :, 1:header].contiguous().view(torch.int32)
        mirrored = torch.stack([words[:, :, line // 32] >> (31 - line % 32) & 1 for line in range(size // 4)], 2)
        lines = torch.tensor([int(level) for level in LEVELS.split(",")])[codes.long()] ^ 255 * mirrored
    values = (lines.double() - 128) * scales[:, :, None, :, None]
    values = values.permute(0, 3, 1, 2, 4).reshape(-1, layout.padded)[: layout.outputs]
    scaled = functional.pad(inputs * matrix.factors, (0, layout.padded - layout.inputs)).double()
    rotated = scaled.unflatten(1, (-1, size)) @ torch.tensor(scipy.linalg.hadamard(size)).double()
    step = rotated.abs().amax(2, keepdim=True) / peak
    return (((rotated / step).round() * step).flatten(1) @ values.T).float()


def error_of(found, exact):
    return float((found - exact).square().mean() / exact.square().mean())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("variant", slow_except(VARIANTS, VARIANTS[0]))
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", [(7, 16), (90, 208), (600, 384), (33, 512)])
def test_a_product_is_its_twins_and_a_row_has_the_same_bits_in_any_batch(variant, bits, shape):
    weight, inputs = torch.randn(shape), torch.randn(280, shape[1])
    matrix = RoundedMatrix.of(weight, bits, library.load(variant), input_sizes(torch.randn(2000, shape[1])))
    found = matrix.times(inputs)
    assert error_of(found, twin(matrix, inputs, 63 if variant == "avx2" else 127)) < 1e-7
    assert error_of(found, inputs @ weight.T) < (3e-4 if bits == 8 else 0.0065)
    for count in (0, 1, 2, 3, 4, 5, 6, 7, 30):
        assert torch.equal(matrix.times(inputs[:count]), found[:count])


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 1e-3), (4, 0.03)])
def test_huge_inputs_do_not_drown_the_others(bits, tolerance):
    """LMs have a few inputs that are huge in every token, and meet them with small weights."""
    sizes = torch.ones(256).index_fill(0, torch.tensor([3, 100]), 300)
    weight, inputs = torch.randn(64, 256) / sizes, torch.randn(1100, 256) * sizes
    matrix = RoundedMatrix.of(weight, bits, BEST, input_sizes(inputs[100:]))
    assert error_of(matrix.times(inputs[:100]), inputs[:100] @ weight.T) < tolerance


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_input_or_a_weight_that_is_no_number_does_not_become_one(bad):
    inputs = torch.randn(3, 128)
    inputs[1, 70] = bad
    found = RoundedMatrix.of(torch.randn(16, 128), 8, BEST).times(inputs)
    assert found.isfinite().all(1).tolist() == [True, False, True]
    assert RoundedMatrix.of(inputs, 8, BEST).times(torch.randn(128)).isfinite().tolist() == [True, False, True]


def test_the_gradient_is_nearly_that_of_the_unrounded_matrix():
    weight, inputs, pull = torch.randn(61, 96), torch.randn(2, 5, 96, requires_grad=True), torch.randn(2, 5, 61)
    linear = RoundedLinear(lambda: weight, None, BEST)
    assert torch.allclose(linear(inputs), inputs @ weight.T, atol=1e-4)
    linear.take(RoundedMatrix.of(weight, 8, BEST))
    assert error_of(torch.autograd.grad(linear(inputs), inputs, pull)[0], pull @ weight) < 3e-4


def rounded(folder, form="int8"):
    tokenizer = Tokenizer(reference := Reference(str(folder)))
    return load_lm(
        reference, tokenizer.size, torch.float32, torch.device("cpu"), False, rounding=(form, tokenizer.encode)
    )


def states(lm):
    return lm(ids := torch.arange(4, 24)[None], ids >= 0)


@pytest.fixture
def roundings(monkeypatch):
    """Lists the forms that were made."""
    made, make = [], weights.RoundedWeights._round
    monkeypatch.setattr(weights.RoundedWeights, "_round", lambda self, *rest: made.append(rest[0]) or make(self, *rest))
    return made


def test_it_is_rounded_once_and_again_if_the_file_is_cut_or_the_lm_changes(tmp_path, cache, roundings):
    first = states(rounded(folder := save_tiny_lm(tmp_path / "lm", "llama")))
    assert torch.equal(states(rounded(folder)), first) and roundings == ["int8"]
    [path] = cache.glob("rounded/*.int8")
    os.truncate(path, 100)
    assert torch.equal(states(rounded(folder)), first) and roundings == ["int8"] * 2
    os.utime(path, (0, 0))  # Nothing has opened it for years.
    other = rounded(save_tiny_lm(folder, "llama", initializer_range=0.1))
    assert not torch.allclose(states(other), first, atol=0.1) and len(roundings) == 3 and not path.exists()


def test_a_stopped_rounding_leaves_nothing_and_a_full_cache_loses_only_time(lm, cache, monkeypatch, capsys):
    def fail(error):
        monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(error))

    fail(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        rounded(lm)
    fail(OSError(28, "No space left on device"))
    held = states(rounded(lm))
    assert "(No space left on device), so the next run rounds it again" in capsys.readouterr().err
    assert {path.name for path in cache.glob("rounded/*")} <= {"lock"}
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert torch.equal(states(rounded(lm)), held)


@pytest.mark.parametrize("files", ["whole", "sharded", "pickled"])
def test_only_the_files_that_transformers_loads_are_read(tmp_path, files):
    expected = states(rounded(folder := save_tiny_lm(tmp_path / "lm", "llama")))
    model = AutoModelForCausalLM.from_pretrained(folder)
    save_file({name: -weight for name, weight in model.state_dict().items()}, folder / "model_old.safetensors")
    if files == "sharded":
        model.save_pretrained(folder, max_shard_size="50KB")
    if files == "pickled":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    if files != "whole":
        (folder / "model.safetensors").rename(folder / "moved")
    assert torch.equal(states(rounded(folder)), expected)


def test_no_matrix_is_held_unrounded(tmp_path):
    lm = rounded(save_tiny_lm(tmp_path, "qwen3", dtype=torch.bfloat16, tie_word_embeddings=False), "int4")
    held = [weight for weight in lm.parameters() if weight.dim() == 2 and weight.untyped_storage().nbytes() > 4]
    assert [(weight is lm.model.get_input_embeddings().weight, weight.dtype) for weight in held] == [
        (True, torch.bfloat16)
    ]
    assert states(lm).dtype == lm.dtype == torch.float32


@pytest.mark.slow
def test_what_the_cache_keeps_does_not_depend_on_the_model_that_made_it(tiny_lm, cache, tmp_path):
    train(COLOURS, tiny_lm("llama"), out=tmp_path / "model", steps=10, summary_rows=0, as_text=True)
    graftlm.load(tmp_path / "model", device="cpu", quantize="int8")._model.lm.round_to("int4")
    [path] = cache.glob("rounded/*.int4")
    under_lora = path.read_bytes()
    path.unlink()
    rounded(tiny_lm("llama"), "int4")
    assert path.read_bytes() == under_lora
