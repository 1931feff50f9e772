import json
import shutil

import pytest
import torch
from support import COLOURS, MIXED, MIXED_INPUTS, overfit, train, untrained, write_csv
from tiny_lms import save_tiny_lm

import graftlm
from graftlm.engine.runners.native import build, library
from graftlm.engine.runners.native.kernel import Kernel
from graftlm.engine.runners.native.scoring import token_logprobs
from graftlm.engine.score import top_logprobs
from graftlm.search.interface import Targets

pytestmark = pytest.mark.slow

VARIANTS = library.usable_variants()
TARGETS = Targets(
    [[5, 6, 7, 8, 9, 10, 11, 12, 13], [20], [30, 31, 32], [5, 6, 9], [5, 6], [30, 31, 32]], [2, 0, 2, 2, 2, 2]
)


def score(kernel, model, rows):
    return token_logprobs(kernel, model.method, model.encode_rows(rows), TARGETS)


def rounded(weight):
    """The plain twin of the kernel's rounding: each 64 of an output's weights share a scale."""
    scales = [part.abs().amax(1, keepdim=True) / 127 for part in weight.split(64, 1)]
    return torch.cat(
        [(part / scale).round() * scale for part, scale in zip(weight.split(64, 1), scales, strict=True)], 1
    )


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-5), ("bfloat16", 0.05), ("int8", 2e-3)])
@torch.no_grad()
def test_scores_are_those_of_the_lm_with_the_same_weights(tmp_path, family, precision, tolerance):
    sizes = (
        {"n_inner": 3088, "num_attention_heads": 3} if family == "gpt2" else {"head_dim": 16, "intermediate_size": 48}
    )
    model, rows = untrained(save_tiny_lm(tmp_path, family, hidden_size=96, initializer_range=0.1, **sizes))
    for name, weight in model.lm.named_parameters():  # The kernel's type then loses nothing more of them.
        if precision == "int8" and weight.dim() == 2 and "wpe" not in name:
            own = weight.T if ".h." in name else weight
            own.copy_(rounded(own))
        elif precision == "bfloat16":
            weight.copy_(weight.bfloat16())
    expected, source = model(model.collate(rows, TARGETS)), model.encode_rows(rows)
    for weight in model.lm.parameters() if precision == "bfloat16" else ():
        weight.data = weight.data.bfloat16()
    for variant in VARIANTS:
        kernel = Kernel(model.lm, precision == "int8", variant)
        assert kernel.precision == precision
        found = token_logprobs(kernel, model.method, source, TARGETS)
        assert (found - expected).abs().max() <= tolerance, variant


@torch.no_grad()
def test_weights_that_bfloat16_holds_exactly_are_read_in_it_with_the_same_bits(lm):
    model = untrained(lm)[0]
    for weight in model.lm.parameters():
        weight.copy_(weight.bfloat16())
    kernel, states = Kernel(model.lm, False, VARIANTS[-1]), torch.randn(40, model.lm.width)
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


@torch.no_grad()
def test_huge_numbers_that_all_final_states_share_cost_nothing(tiny_lm):
    model, rows = untrained(tiny_lm("gpt2"))
    model.lm.backbone.ln_f.bias[3] = 300
    model.lm.backbone.wte.weight[:, 3] *= 0.01
    found = score(Kernel(model.lm, True, VARIANTS[-1]), model, rows)
    assert (found - model(model.collate(rows, TARGETS))).abs().max() < 0.1


def test_the_flag_reaches_writing_and_scoring(colours, cli, tmp_path):
    status, text, log = cli("generate", colours, "colour=red", "--quantize", "int8", "--explain")
    assert (status, text) == (0, "apple\n")
    assert "Engine: kernel (" in log and "int8)" in log
    table = write_csv(tmp_path / "rows.csv", COLOURS)
    reports = [json.loads(cli("evaluate", colours, table, "--json", *more)[1]) for more in ([], ["--quantize", "int8"])]
    exact, rounded = (report["metrics"]["perplexity"] for report in reports)
    assert exact != rounded == pytest.approx(exact, rel=0.015)
    assert cli("generate", colours, "colour=red", "--quantize", "int4")[0] == 2


def test_the_likeliest_tokens_are_those_of_the_rounded_model(colours):
    rounded = graftlm.load(colours, device="cpu", quantize="int8")
    text = rounded.generate(COLOURS[0], beams=1)
    best, exact = (
        [tokens[0][1] for tokens in top_logprobs(model._runtime, {"colour": "red"}, text._ids, 1)]
        for model in (rounded, graftlm.load(colours, device="cpu"))
    )
    assert exact != pytest.approx(text.token_logprobs, abs=2e-6) == best


def test_saving_keeps_the_exact_weights(tiny_lm, tmp_path):
    model = train(MIXED, tiny_lm("gpt2"), steps=2, out=tmp_path / "first")
    for options in ({}, {"quantize": "int8"}):
        loaded = graftlm.load(tmp_path / "first", device="cpu", **options)
        loaded.generate(MIXED, max_new_tokens=2)
        loaded.save(tmp_path / "copy", overwrite=True)
        copy = graftlm.load(tmp_path / "copy", device="cpu")
        torch.testing.assert_close(copy._model.state_dict(), model._model.state_dict(), atol=0, rtol=0)


def test_a_model_that_cannot_be_quantised_says_so_and_still_writes(tiny_lm, tmp_path, capsys):
    overfit(COLOURS, tiny_lm("phi"), out=tmp_path, steps=25)
    assert graftlm.load(tmp_path, device="cpu", quantize="int8").generate(COLOURS[0]).text == "apple"
    assert "The LM is not quantised, and runs as it was saved: the C kernel cannot" in capsys.readouterr().err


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
