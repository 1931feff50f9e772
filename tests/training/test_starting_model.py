"""Which LM a run starts from, and the refusal of one that cannot fit."""

import pytest
import torch
from exports import dataset
from media_samples import noise
from PIL import Image
from support import COLOURS, train
from tiny_lms import make_tokenizer
from transformers import LlamaConfig

from graftlm import GraftError
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.methods.base import methods
from graftlm.training import memory, starting_model
from graftlm.training.settings import parse_settings

ENGLISH, GERMAN = "The dog is in the park with a ball.", "Der Hund spielt im Park mit einem roten Ball."


def drawing(seed):
    image = Image.new("RGB", (80, 80), "white")
    image.paste("red", (seed, 10, seed + 20, 30))
    return image


def photo(seed):
    return noise(seed, (80, 80))


@pytest.fixture
def choose(monkeypatch):
    def pinned(reference):
        if reference.name in missing:
            raise Unavailable("It is offline.")
        return reference

    def run(cell=str, text=ENGLISH, device="cpu", gigabytes=8, **settings):
        monkeypatch.setattr(starting_model, "total_memory", lambda device: gigabytes * 1e9)
        chosen, options = parse_settings({"target": "text", **settings})
        data = dataset([{"x": cell(n), "text": text} for n in range(12)], **settings)
        spec = methods[chosen.method].method_spec(options)
        reference, reason = starting_model.choose_lm(data, chosen, spec, torch.device(device))
        return f"{reference.name}: {reason}"

    monkeypatch.setattr(Reference, "pinned", pinned)
    run.missing = missing = []
    return run


@pytest.mark.parametrize(
    ("case", "name", "reason"),
    [
        ({}, "SmolLM2-135M", "small enough"),
        ({"cell": photo}, "SmolVLM-256M", "pretrained on photographs"),
        ({"cell": drawing}, "SmolLM2-135M", "unlike photographs"),
        ({"cell": photo, "method": "prefix"}, "SmolLM2-135M", "small enough"),
        ({"cell": photo, "kinds": {"image": {"grid": 2}}}, "SmolLM2-135M", "small enough"),
        ({"cell": photo, "device": "cuda", "gigabytes": 24}, "Qwen3-VL-2B", "the GPU has 24 GB"),
        ({"text": GERMAN, "gigabytes": 16}, "Qwen3-0.6B", "not in English"),
        ({"text": GERMAN}, "SmolLM2-135M", "would need a larger machine"),
        ({"cell": photo, "lm": "mine"}, "mine", "as given"),
    ],
)
def test_the_lm_follows_the_data_and_the_machine(choose, case, name, reason):
    chosen = choose(**case)
    assert name in chosen.partition(":")[0] and reason in chosen


def test_many_pictures_and_a_missing_model_lead_to_an_encoder(choose, monkeypatch):
    choose.missing.append("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert "SmolLM2-135M: HuggingFaceTB/SmolVLM-256M-Instruct could not be fetched" in choose(photo)
    monkeypatch.setitem(starting_model.MOST_PICTURES, "cpu", 5)
    assert "enough to train a faster encoder" in choose(photo)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    LlamaConfig(num_hidden_layers=8).save_pretrained(tmp_path)  # It has 1.9B parameters, and no weights.
    make_tokenizer().save_pretrained(tmp_path)
    for name in ("total_memory", "free_memory"):
        monkeypatch.setattr(memory, name, lambda device: 8e9)
    with pytest.raises(GraftError, match=r"needs \d+\.\d GB .* has 8\.0 GB free\. With --tune lora.* it would take"):
        train(COLOURS, str(tmp_path), tune="full", as_text=True)
