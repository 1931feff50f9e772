import shutil

import pytest
import torch
from support import COLOURS, MIXED, MIXED_INPUTS, overfit, untrained
from tiny_lms import save_tiny_lm

import graftlm
from graftlm.engine.runners.native.kernel import Kernel
from graftlm.engine.runners.native.scoring import token_logprobs
from graftlm.kernel import build, library
from graftlm.search.interface import Targets

pytestmark = pytest.mark.slow

VARIANTS = library.usable_variants()
TARGETS = Targets(
    [[5, 6, 7, 8, 9, 10, 11, 12, 13], [20], [30, 31, 32], [5, 6, 9], [5, 6], [30, 31, 32]], [2, 0, 2, 2, 2, 2]
)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-5), ("bfloat16", 0.05)])
@torch.no_grad()
def test_scores_are_those_of_the_lm_with_the_same_weights(tmp_path, family, precision, tolerance):
    sizes = (
        {"n_inner": 3088, "num_attention_heads": 3} if family == "gpt2" else {"head_dim": 16, "intermediate_size": 48}
    )
    model, rows = untrained(save_tiny_lm(tmp_path, family, hidden_size=96, initializer_range=0.1, **sizes))
    for weight in model.lm.parameters():  # The kernel's type then loses nothing more of them.
        if precision == "bfloat16":
            weight.copy_(weight.bfloat16())
    expected, source = model(model.collate(rows, TARGETS)), model.encode_rows(rows)
    for weight in model.lm.parameters() if precision == "bfloat16" else ():
        weight.data = weight.data.bfloat16()
    for variant in VARIANTS:
        kernel = Kernel(model.lm, variant)
        assert kernel.precision == precision
        found = token_logprobs(kernel, model.method, source, TARGETS)
        assert (found - expected).abs().max() <= tolerance, variant


@torch.no_grad()
def test_weights_that_bfloat16_holds_exactly_are_read_in_it_with_the_same_bits(lm):
    model = untrained(lm)[0]
    for weight in model.lm.parameters():
        weight.copy_(weight.bfloat16())
    kernel, states = Kernel(model.lm, VARIANTS[-1]), torch.randn(40, model.lm.width)
    assert kernel.weights.bytes == 2 * kernel.weights.count
    assert torch.equal(kernel.logprobs(states[:3]), kernel.logprobs(states)[:3])


@pytest.mark.parametrize("tune", ["full", "frozen"])
def test_an_lm_in_bfloat16_takes_the_kernel(tiny_lm, tmp_path, tune, monkeypatch):
    has = dict(torch.cpu.get_capabilities()) | {"amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    overfit(MIXED, tiny_lm("llama"), steps=2, out=tmp_path, tune=tune, input=MIXED_INPUTS)
    fast, plain = (graftlm.load(tmp_path, device="cpu", dtype="bfloat16", engine=name) for name in ("auto", "plain"))
    assert fast.explain().endswith("bfloat16)")
    text = fast.generate(MIXED[0], beams=1, max_new_tokens=3, min_new_tokens=3)
    assert text.token_logprobs[0] == pytest.approx(plain.generate(MIXED[0], beams=1).token_logprobs[0], abs=0.05)


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """A package that was installed without its kernel."""
    shutil.copytree(build.SOURCES, tmp_path / "sources", ignore=shutil.ignore_patterns("*.so"))
    monkeypatch.setattr(build, "SOURCES", tmp_path / "sources")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)


def test_without_a_compiler_it_writes_by_the_static_step(colours, unbuilt, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    model = graftlm.load(colours, device="cpu")
    assert model.generate(COLOURS[0]).text == "apple"
    assert "static, because the C kernel cannot run this LM: the kernel is not built (no C compiler" in model.explain()


def test_a_missing_kernel_is_compiled_once_and_kept(colours, unbuilt, cache, monkeypatch):
    assert graftlm.load(colours, device="cpu", quantize="int8").explain().startswith("kernel")
    assert len(list(cache.glob("kernels/*.so"))) == 1
    monkeypatch.setenv("CC", "no-such-compiler")
    assert graftlm.load(colours, device="cpu", quantize="int8").generate(COLOURS[0]).text == "apple"
