"""Writes tests/fixtures/format-N and checkpoint-N for the current format version. Run it once, when that is new."""

import itertools
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from media_samples import container_bytes, noise, sound_bytes, tone
from support import SMALL_SCRATCH, overfit, settings_of
from tiny_encoders import save_tiny
from tiny_lms import make_tokenizer, save_tiny_lm
from tiny_multimodal import save_tiny_multimodal
from unfinished import train_run

from graftlm.storage.migrations import FORMAT_VERSION
from graftlm.training.loop.trainer import Trainer

KINDS = ("text", "label", "number", "image", "audio", "vector", "series")
CELLS = [
    ("a small cat", "red", 1.5, "0.png", "0.wav", [1000, 2, 3], [[0, 1], [1, 1], [5, 1]]),
    ("a large dog", "blue", 250, "1.png", "1.wav", [1001, 2, 2], [[0, 1], [0, 1], [0, 1], [0, -4]]),
]
# Between them, they have every sort of stored tensor but those of the largest parts: the tagger and two fusions' MLPs.
OTHERS = (
    "psa:new-encoder",
    "context-attn:lm-copy",
    "multi-input",
    "repr",
    "transformer:tgt-elmo",
    "deep-fusion",
    "noisy-channel",
    "noisy-channel:latent",
    "zero-shot",
)


def main():
    folder = Path(__file__).resolve().parent / "fixtures" / f"format-{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    rows = [
        dict(zip(KINDS, cells, strict=True), out=out)
        for cells, out in zip(CELLS, ("a red apple", "the sky"), strict=True)
    ]
    for index, row in enumerate(rows):
        row |= {"video": f"{index}.mp4", "tags": ["a", "b"][index:]}
        (folder / row["video"]).write_bytes(container_bytes([noise(index + turn, (16, 16)) for turn in range(4)]))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for index in range(2):
        noise(index, (16, 16)).save(folder / f"{index}.png")
        (folder / f"{index}.wav").write_bytes(sound_bytes(tone(0.1, 300 + 2000 * index)))
    expected = {}
    with tempfile.TemporaryDirectory() as scratch:
        work, small = Path(scratch).resolve(), {"hidden_size": 16}
        llama = save_tiny_lm(work / "llama", "llama", make_tokenizer("pieces", chat=True), **small)
        gpt2 = save_tiny_lm(work / "gpt2", **small)
        kinds = {
            "image": {"model": str(save_tiny("dinov2", work / "dinov2"))},
            "audio": {"model": str(save_tiny("wav2vec2", work / "wav2vec2")), "tune": True},
            "series": {"hidden": 32, "layers": 1},
        }
        bert = {"text": {"model": str(save_tiny("bert", work / "bert"))}}
        cases = {
            "psa": {"lm": llama, "input": {k: k for k in KINDS}, "kinds": kinds, "source_layers": 1, "prompt": "Say"},
            "prefix-lora": {"lm": gpt2, "method": "prefix", "tune": "lora", "input": "text:text", "columns": bert},
            "shallow-fusion": {"lm": gpt2, "method": "shallow-fusion", "input": "label:label", "width": 16},
        }
        fields = ["label:label", "number:number", "tags:list", "out:text"]
        cases["fields"] = {"lm": gpt2, "input": "text:text", "target": fields, "max_chars": 40, "ban": "cheap"}
        cases["tower"] = {"lm": str(save_tiny_multimodal(work / "idefics3", "idefics3")), "input": "image:image"}
        cases["video"] = {"lm": gpt2, "input": "video:video", "kinds": {"video": kinds["image"]}}
        cases["rounded"] = {"lm": llama, "input": "text:text", "quantize": "int4"}
        cases["examples"] = {"lm": llama, "input": "text:text", "tune": "none", "examples": 1, "prompt": "Say"}
        cases["examples"] |= {"steps": None, "lr": None, "decoding": {"max_new_tokens": 6, "worn": ["sky"]}}
        tiny = {"lm": gpt2, "input": "text:text"}
        for name in OTHERS:
            width = {"width": 8} if settings_of(name).keys() >= SMALL_SCRATCH.keys() else {}
            cases[name.replace(":", "-")] = (
                tiny | width | {"method": name, "decoding": {"beams": 2, "max_new_tokens": 6}}
            )
        cases["transformer-tgt-elmo"] |= {"source_lm": "elmo", "source_model": bert["text"]["model"]}
        for name, settings in cases.items():
            settings = {"target": "out", "self_contained": True, "steps": 200} | settings
            model = overfit(folder / "rows.jsonl", out=folder / name, **settings)
            results = model.generate(folder / "rows.jsonl")
            expected[name] = [{"text": result.text, "token_logprobs": result.token_logprobs} for result in results]
            (folder / name / "README.md").unlink()
            manifest = folder / name / "graftlm.json"
            manifest.write_text(manifest.read_text().replace(f"{work}/", "tiny/").replace(f"{folder}/", "HERE/"))
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def checkpoint():
    """Stops a run in the middle of its second stage."""
    folder = Path(__file__).resolve().parent / "fixtures" / f"checkpoint-{FORMAT_VERSION}"
    calls, after_update = itertools.count(1), Trainer._after_update
    save_tiny_lm(folder / "lm", hidden_size=16, num_hidden_layers=1)
    with (
        mock.patch.object(Trainer, "_after_update", lambda *args: 1 / (7 - next(calls)) and after_update(*args)),
        suppress(ZeroDivisionError),
    ):
        train_run(folder, checkpoint_every=1)
    manifest = folder / "run" / "graftlm-checkpoint" / "graftlm.json"
    manifest.write_text(manifest.read_text().replace(str(folder.resolve()), "HERE"))


if __name__ == "__main__":
    os.environ.update(GRAFTLM_CHECKER="none", GRAFTLM_PICTURE_CHECKER="none")  # Each folder would get their copies.
    with mock.patch("graftlm.model.perception.fast_dtype", lambda device: torch.float32):  # as on any processor
        main()
    checkpoint()
