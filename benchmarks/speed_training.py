"""Training beside transformers' Trainer, on the same LM, rows and batch size."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from corpora import Rows, e2e, jsonl, sample, unpack
from peers import NO_HUB_KERNELS
from PIL import Image

from graftlm.core.hardware import fast_dtype
from graftlm.core.messages import quiet
from graftlm.methods.base import Train
from graftlm.training.dataset import read_dataset
from graftlm.training.loop.step import TrainStep
from graftlm.training.objectives.cross_entropy import CrossEntropy
from graftlm.training.plan import build, make_plan
from graftlm.training.prepare.base import TrainingSet
from graftlm.training.settings import parse_settings

BATCH, TIMED_STEPS = 16, 5
IMAGES, EPOCHS, ENCODER = 32, 3, "facebook/dinov2-small"
SAME_WORK = {"null_share": 0, "rename_share": 0, "valid_share": 0, "lean": False}


@quiet()
def our_step(rows: Rows, target: str, **args: Any) -> TrainStep:
    settings, options = parse_settings({"target": target} | SAME_WORK | args)
    plan = make_plan(read_dataset(rows, None, settings), settings, options)
    model = build(plan).train()
    return TrainStep(CrossEntropy(model, Train(), plan, TrainingSet.of(plan)))


def trainer(model: Any, examples: list[Any], collate: Any, device: str, **settings: Any) -> transformers.Trainer:
    native = fast_dtype(torch.device(device)) == torch.bfloat16
    common = {"use_cpu": device == "cpu", "bf16": native, "optim": "adamw_torch_fused", "report_to": []}
    common |= {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(tempfile.mkdtemp(), **common, **settings)
    return transformers.Trainer(model, arguments, data_collator=collate, train_dataset=examples)


def fused(lm: str, **changes: Any) -> Any:
    """The LM's config with GELU in one kernel, as graftlm has it."""
    config = transformers.AutoConfig.from_pretrained(lm, use_cache=False)
    config.update(changes)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"
    return config


def _now(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def prompted(rows: Rows, lm: str) -> tuple[Any, list[dict[str, list[int]]]]:
    """Returns the tokenizer, and E2E's rows as the Trainer takes them. The tokens are those that graftlm makes."""
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(lm), []
    tokenizer.pad_token = tokenizer.eos_token
    for row in rows:
        prompt, target = tokenizer.encode(f"mr: {row['mr']}\nref:"), tokenizer.encode(f" {row['ref']}")
        target.append(tokenizer.eos_token_id)
        examples.append({"input_ids": prompt + target, "labels": [-100] * len(prompt) + target})
    return tokenizer, examples


def e2e_rates(data: Path, lm: str, device: str) -> dict[str, float]:
    """Examples a second, after a first step. Batches differ in length, so it is counted through their real tokens."""
    rows, steps = sample(e2e(data, "train"), 2000), 1 + TIMED_STEPS * (1 if device == "cpu" else 20)
    tokenizer, examples = prompted(rows, lm)
    mean = sum(len(example["labels"]) for example in examples) / len(examples)
    marks: list[tuple[float, int]] = []

    def rate() -> float:
        return sum(tokens for _, tokens in marks[1:steps]) / (marks[steps][0] - marks[1][0]) / mean

    model = transformers.AutoModelForCausalLM.from_pretrained(
        lm, dtype=torch.float32, config=fused(lm), **NO_HUB_KERNELS
    )
    model.register_forward_pre_hook(
        lambda _, __, batch: marks.append((_now(device), int(batch["attention_mask"].sum()))), with_kwargs=True
    )
    settings = {"per_device_train_batch_size": BATCH, "max_steps": steps, "train_sampling_strategy": "group_by_length"}
    trainer(model, examples, transformers.DataCollatorForSeq2Seq(tokenizer), device, **settings).train()
    marks.append((_now(device), 0))
    record, third = {"Trainer": rate()}, model.config.num_hidden_layers // 3
    del model
    for name, layers in (("graftlm", None), ("graftlm, a third of the source layers", third)):
        update = our_step(rows, "ref", lm=lm, batch_size=BATCH, source_layers=layers, device=device)
        marks.clear()
        for _, batch in zip(range(steps), update.objective.batches(), strict=False):
            marks.append((_now(device), sum(pair.length for pair in batch)))
            update(batch)
        marks.append((_now(device), 0))
        record[name] = rate()
        del update
    return record


def caption_seconds(data: Path, work: Path, lm: str, device: str, encoder: str = ENCODER) -> dict[str, float]:
    """From loading the models to the last update. Both keep the encoder and the LM frozen."""
    folder = unpack(data, "captions", work)
    rows = [row | {"image": str(folder / row["image"])} for row in sample(jsonl(data, "captions", "train"), IMAGES)]
    start = _now(device)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, GRAFTLM_CACHE=cache):
        inputs = {"input": "image", "kinds": {"image": {"model": encoder}}}
        update = our_step(rows, "captions", lm=lm, epochs=EPOCHS, batch_size=32, device=device, **inputs)
        for _, batch in zip(range(update.plan.schedule.steps), update.objective.batches(), strict=False):
            update(batch)
    record, start = {"graftlm": _now(device) - start}, _now(device)
    del update

    tokenizer = transformers.AutoTokenizer.from_pretrained(lm)
    processor = transformers.AutoImageProcessor.from_pretrained(encoder, backend="pil")
    decoder = fused(lm, is_decoder=True, add_cross_attention=True)
    model = transformers.VisionEncoderDecoderModel(
        encoder=transformers.AutoModel.from_pretrained(encoder, **NO_HUB_KERNELS),
        decoder=transformers.AutoModelForCausalLM.from_pretrained(lm, config=decoder, **NO_HUB_KERNELS),
    )
    model.config.decoder_start_token_id = model.config.pad_token_id = tokenizer.eos_token_id
    for name, weight in model.named_parameters():
        weight.requires_grad_("cross" in name or "enc_to_dec" in name)

    def collate(pairs: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
        ids = [torch.tensor([*tokenizer.encode(text), tokenizer.eos_token_id]) for _, text in pairs]
        pixels = processor([Image.open(path).convert("RGB") for path, _ in pairs], return_tensors="pt")
        return {**pixels, "labels": torch.nn.utils.rnn.pad_sequence(ids, True, -100)}

    pairs = [(row["image"], text) for row in rows for text in row["captions"]]
    trainer(model, pairs, collate, device, per_device_train_batch_size=32, num_train_epochs=EPOCHS).train()
    return record | {"VisionEncoderDecoderModel": _now(device) - start}
