"""What users do, on a GPU. The CPU's results for the same model folder are the reference."""

import json
import math
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from media_samples import noise, sound_bytes, tone
from servers import PHOTO, encoded, generate, serving, wait_until
from support import COLOURS, METHODS, MIXED, MIXED_INPUTS, VARIANTS, overfit, train, write_csv
from torch.optim.optimizer import register_optimizer_step_post_hook

import graftlm
from graftlm.server.context import RequestContext

pytestmark = pytest.mark.slow
EVERY_KIND = [
    {"text": "a small cat", "label": "red", "number": 1.5, "vector": [9.0, 2, 3], "series": [[0, 1], [1, 1], [5, 1]]}
    | {"image": noise(0), "audio": sound_bytes(tone(0.1, 200)), "out": "a red apple"},
    {"text": "the dog is up", "label": "blue", "number": 250, "vector": [1.0, 2, 2], "series": [[0, 1], [0, -4]]}
    | {"image": noise(1), "audio": sound_bytes(tone(0.2, 3000)), "out": "the sky"},
]
KINDS = [name for name in EVERY_KIND[0] if name != "out"]
READ_KINDS = ["text", "label", "number"]
SEARCHES = {
    "greedy": {"beams": 1},
    "beams": {"beams": 2, "no_repeat_ngram": 2},
    "sampling": {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "n": 2, "seed": 1, "repetition_penalty": 1.2},
    "steered": {"beams": 2, "steer": True, "n": 2},
    "guidance": {"beams": 1, "guidance": 2},
}
# The others only put the same modules together in another way.
DISTINCT_VARIANTS = [name for name in VARIANTS if not name.endswith(("lm-copy", "repr:copy", "tgt-ft", "postnorm"))]
SHORT = {"decoding": {"max_new_tokens": 3}, "steps": 2}
ONE_STEP = SHORT | {"steps": 1}
TOLERANCE = 1e-3  # of a token's log-probability in float32, since a GPU's kernels add in another order


def assert_same_results(results, expected, tolerance=TOLERANCE):
    found, wanted = ([text for result in both for text in result.candidates] for both in (results, expected))
    assert [text.tokens for text in found] == [text.tokens for text in wanted]
    for text, reference in zip(found, wanted, strict=True):
        assert text.token_logprobs == pytest.approx(reference.token_logprobs, abs=tolerance)


def assert_works_as_on_the_cpu(folder, rows, device, searches=SEARCHES):
    on_device, on_cpu = (graftlm.load(folder, device=name, dtype="float32") for name in (device, "cpu"))
    for search in searches:
        settings = SEARCHES[search]
        assert_same_results(on_device.generate(rows, **settings), on_cpu.generate(rows, **settings))
    targets = [row[on_cpu.target] for row in rows]
    assert_same_results(on_device.score(rows, targets), scores := on_cpu.score(rows, targets))
    return on_device, on_cpu, scores


def assert_works_in_half_precision(folder, rows, device, dtype, exact_scores):
    model = graftlm.load(folder, device=device, dtype=dtype)
    assert all(math.isfinite(result.logprob) for result in model.generate(rows, beams=2))
    assert_same_results(model.score(rows, [row[model.target] for row in rows]), exact_scores, tolerance=0.5)


def on_mps_too(values, chosen):
    """Cases for the `device` fixture, of which only some repeat on the stand-in for MPS."""
    return [pytest.param(value, marks=[pytest.mark.also_on_mps] if value in chosen else []) for value in values]


@pytest.fixture(scope="module")
def encoders(tiny_encoder):
    series = {"hidden": 32, "layers": 1}
    return {"image": {"model": tiny_encoder("dinov2")}, "audio": {"model": tiny_encoder("wav2vec2")}, "series": series}


@pytest.fixture(scope="module")
def gpt2(tiny_lm):
    return tiny_lm("gpt2")


@pytest.mark.also_on_mps
def test_the_default_method_with_every_kind(device, gpt2, encoders, tmp_path):
    inputs = {"input": {kind: kind for kind in KINDS}, "kinds": encoders, "valid": EVERY_KIND}
    train(EVERY_KIND, gpt2, target="out", out=tmp_path / "model", device=device, precision="auto", **inputs, **SHORT)
    on_device, on_cpu, scores = assert_works_as_on_the_cpu(tmp_path / "model", EVERY_KIND, device)
    assert_works_in_half_precision(tmp_path / "model", EVERY_KIND, device, "float16", scores)
    assert "".join(on_device.stream(EVERY_KIND[0], beams=1)) == on_cpu.generate(EVERY_KIND[0], beams=1).text
    found, wanted = (model.evaluate(EVERY_KIND, metric=["perplexity", "chrf"]) for model in (on_device, on_cpu))
    assert found["metrics"] == pytest.approx(wanted["metrics"], rel=TOLERANCE)


@pytest.mark.parametrize("method", on_mps_too([method for method in METHODS if method != "psa"], ["context-attn"]))
def test_each_other_method(device, gpt2, method, tmp_path):
    settings = {"input": {kind: kind for kind in READ_KINDS}, "device": device, "precision": "auto"}
    overfit(EVERY_KIND, gpt2, method, "out", out=tmp_path / "model", **settings, **ONE_STEP)
    _, _, scores = assert_works_as_on_the_cpu(tmp_path / "model", EVERY_KIND, device, ["beams"])
    assert_works_in_half_precision(tmp_path / "model", EVERY_KIND, device, "float16", scores)


@pytest.mark.parametrize("variant", on_mps_too(DISTINCT_VARIANTS, ["psa:copy", "noisy-channel:latent"]))
def test_each_variant_of_a_method(device, lm, variant, tmp_path):
    overfit(MIXED[:2], lm, variant, input="note:text", out=tmp_path, device=device, precision="auto", **ONE_STEP)
    assert_works_as_on_the_cpu(tmp_path, MIXED[:2], device, ["beams"])


@pytest.mark.parametrize(
    ("tune", "precision"),
    [("full", "float16"), pytest.param("lora", "bfloat16", marks=pytest.mark.also_on_mps), ("frozen", "float16")],
)
def test_each_way_of_tuning_learns_in_half_precision(device, lm, tune, precision, tmp_path):
    settings = {"input": "colour:label", "tune": tune, "precision": precision, "null_share": 0, "device": device}
    settings |= {"gradient_checkpointing": precision == "bfloat16", "decoding": {"max_new_tokens": 3}}
    untrained = overfit(COLOURS, lm, **settings, steps=1, lr=1e-9, new_lr=1e-9)
    overfit(COLOURS, lm, **settings, steps=5).save(tmp_path / "model")
    _, _, scores = assert_works_as_on_the_cpu(tmp_path / "model", COLOURS[:2], device, ["greedy"])
    assert_works_in_half_precision(tmp_path / "model", COLOURS[:2], device, precision, scores)
    before = untrained.score(COLOURS[:2], ["apple", "sky"])
    assert sum(result.logprob for result in scores) > sum(result.logprob for result in before) + 0.5


@pytest.mark.parametrize(("kind", "family"), [("image", "resnet"), ("audio", "whisper"), ("text", "bert")])
def test_a_pretrained_encoder_is_tuned(device, lm, tiny_encoder, kind, family, tmp_path):
    inputs = {"input": {kind: kind}, "columns": {kind: {"model": tiny_encoder(family), "tune": True}}}
    overfit(EVERY_KIND, lm, target="out", out=tmp_path / "model", device=device, precision="auto", **inputs, **ONE_STEP)
    assert_works_as_on_the_cpu(tmp_path / "model", EVERY_KIND, device, ["greedy"])


def test_a_resumed_run_ends_where_an_uninterrupted_one_does(device, gpt2, tmp_path):
    settings = SHORT | {"steps": 4, "valid": COLOURS[:2], "validate_every": 1, "checkpoint_every": 1, "device": device}
    whole, updates = overfit(COLOURS, gpt2, tune="full", **settings), []

    def interrupt_the_third_update(*_):
        updates.append("update")
        if len(updates) == 3:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(interrupt_the_third_update):
        with pytest.raises(KeyboardInterrupt):
            overfit(COLOURS, gpt2, tune="full", out=tmp_path / "model", **settings)
        resumed = overfit(COLOURS, gpt2, tune="full", out=tmp_path / "model", resume=True, **settings)
    assert len(updates) == 3 + 2
    assert_same_results(*(model.score(COLOURS[0], ["apple", "sky"]) for model in (resumed, whole)))


@pytest.fixture(scope="module")
def trained(tiny_lm, tmp_path_factory):
    """Gives the folder of a model of MIXED that was trained on the CPU, too briefly to know when to stop."""
    root = tmp_path_factory.mktemp("trained")

    def folder_of(method, family):
        if not (folder := root / f"{method}-{family}").exists():
            overfit(MIXED, tiny_lm(family), method, input=MIXED_INPUTS, out=folder, **SHORT)
        return folder

    return folder_of


@pytest.mark.parametrize(
    ("engine", "method", "family"),
    [
        ("auto", "psa", "llama"),
        pytest.param("static", "psa", "llama", marks=pytest.mark.also_on_mps),
        ("static", "prefix", "gemma2"),
        ("static", "zero-shot", "gpt2"),
        ("compiled", "psa", "gpt2"),
    ],
)
def test_each_engine_writes_what_the_cpu_does(device, replays, trained, engine, method, family, capsys):
    on_cpu = graftlm.load(trained(method, family), device="cpu", engine="plain")
    on_device = graftlm.load(trained(method, family), device=device, engine=engine)
    # The last job has the shape of the first and other rows, so it may use the first one's graphs.
    searches = SEARCHES.values() if (engine, method) == ("static", "psa") else [SEARCHES["greedy"]]
    for rows, settings in [*((MIXED, search) for search in searches), (MIXED[::-1], SEARCHES["greedy"])]:
        found, wanted = (model.generate(rows, max_new_tokens=10, **settings) for model in (on_device, on_cpu))
        assert_same_results(found, wanted)
    assert "".join(on_device.stream(MIXED[0], beams=1)) == on_cpu.generate(MIXED[0], beams=1).text
    assert "could not be" not in capsys.readouterr().err  # compiled, or captured
    assert bool(replays) == ("CUDA graphs" in on_device.explain())
    assert replays or device != "cuda" or engine in ("auto", "plain")


@pytest.mark.parametrize("engine", on_mps_too(["plain", "static"], ["plain"]))
def test_a_long_prompt_is_shared_as_on_the_cpu(device, replays, lm, engine, tmp_path, capsys):
    overfit(MIXED, lm, input=MIXED_INPUTS, prompt="one two three " * 24, out=tmp_path, **ONE_STEP)
    on_cpu, texts = graftlm.load(tmp_path, device="cpu"), [row["text"] for row in MIXED]
    exact, half = (graftlm.load(tmp_path, device=device, dtype=name, engine=engine) for name in ("float32", "float16"))
    assert_same_results(exact.generate(MIXED, beams=2), on_cpu.generate(MIXED, beams=2))
    assert all(math.isfinite(result.logprob) for result in half.generate(MIXED, beams=1))
    assert_same_results(half.score(MIXED, texts), on_cpu.score(MIXED, texts), tolerance=0.5)
    assert "could not be" not in capsys.readouterr().err
    assert bool(replays) == ("CUDA graphs" in exact.explain())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_graphs_in_half_precision_let_rows_finish_apart(device, replays, colours, dtype):
    model = graftlm.load(colours, device=device, dtype=dtype, engine="static")
    results = model.generate([*COLOURS[:5], {"colour": ""}], beams=1, max_new_tokens=20, guidance=1)
    assert [result.text for result in results[:5]] == [row["text"] for row in COLOURS[:5]]
    assert bool(replays) == (device == "cuda")


def test_the_commands(device, cli, lm, tmp_path):
    table, model = write_csv(tmp_path / "rows.csv", COLOURS), tmp_path / "model"
    status, _, error = cli("train", table, "--target=text", "--lm", lm, "--steps=2", "--out", model, "--device", device)
    assert status == 0, error
    evaluate = ["evaluate", model, table, "--metric=perplexity", "--metric=input_use", "--dtype=float32", "--json"]
    found, wanted = (json.loads(cli(*evaluate, "--device", name)[1]) for name in (device, "cpu"))
    assert found["metrics"] == pytest.approx(wanted["metrics"], rel=TOLERANCE)
    assert found["input_use"] == pytest.approx(wanted["input_use"], abs=10 * TOLERANCE)
    write = ["generate", model, "colour=red", "--max-new-tokens=3", "--dtype=float32"]
    assert cli(*write, "--device", device)[:2] == (0, cli(*write, "--device=cpu")[1])


@pytest.mark.parametrize("engine", on_mps_too(["auto", "static"], ["auto"]))
def test_the_server_answers_as_the_cpu_does(device, replays, trained, engine, capsys):
    folder, printed, stopped = trained("psa", "llama"), [], threading.Event()
    rows = [{"note": row["note"], "size": "small"} for row in MIXED]

    def address():
        printed.append(capsys.readouterr().err)
        return re.search(r"http://127\.0\.0\.1:\d+", "".join(printed))

    def ask_and_then_press_ctrl_c():
        try:
            wait_until(lambda: address() or stopped.is_set())
            with httpx.Client(base_url=address()[0], timeout=60, trust_env=False) as client:
                answers = [generate(client, folder.name, row, beams=2) for row in rows]
                return answers, generate(client, folder.name, rows[0], beams=1, stream=True)
        finally:
            if not stopped.is_set():
                signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask_and_then_press_ctrl_c)
        try:
            graftlm.serve(folder, port=0, device=device, engine=engine)
        finally:
            stopped.set()
    (answers, events), on_cpu = asking.result(), graftlm.load(folder, device="cpu")
    wanted = on_cpu.generate(rows, beams=2)
    assert [answer["text"] for answer in answers] == [result.text for result in wanted]
    assert [answer["logprob"] for answer in answers] == pytest.approx([text.logprob for text in wanted], rel=TOLERANCE)
    assert "".join(event["text"] for event in events) == on_cpu.generate(rows[0], beams=1).text
    assert replays or device != "cuda" or engine == "auto"


@pytest.mark.also_on_mps
def test_a_server_on_mps_encodes_on_the_engines_thread(device, lm, tiny_encoder, tmp_path, monkeypatch):
    rows, kinds = (
        [{"photo": noise(seed), "text": "a"} for seed in range(2)],
        {"image": {"model": tiny_encoder("dinov2")}},
    )
    overfit(rows, lm, out=tmp_path / "model", input=["photo:image"], kinds=kinds, **SHORT)
    threads, encode = [], RequestContext._encode
    monkeypatch.setattr(
        RequestContext, "_encode", lambda *args: threads.append(threading.current_thread().name) or encode(*args)
    )
    with serving(tmp_path / "model", device=device) as client:
        generate(client, None, {"photo": encoded(PHOTO)})
    assert [name.startswith("graftlm-engine") for name in threads] == [device == "mps"]
