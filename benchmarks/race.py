"""The time that graftlm takes to reach the best validation loss of transformers' Trainer, on 1,000 rows of E2E.

python benchmarks/race.py DATA [--side trainer|graftlm] [--set KEY=VALUE]

Both take batches of 8 for two epochs, and are validated every half epoch. The seconds are the processor's, of all
threads together, and leave out loading and validation.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from corpora import Rows, e2e, sample
from harness import RESULTS, write_record
from peers import NO_HUB_KERNELS
from provenance import models_in
from speed_training import fused, prompted, trainer

import graftlm
from graftlm.training.loop.step import TrainStep

LM, ROWS, VALID_ROWS, EVERY = "HuggingFaceTB/SmolLM2-135M", 1000, 100, 63
Curve = list[dict[str, float]]


class Validation(transformers.TrainerCallback):
    def __init__(self, examples: list[dict[str, list[int]]]) -> None:
        self.examples, self.curve, self.seconds = examples, Curve(), 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.process_time()

    @torch.no_grad()
    def on_step_end(self, _: Any, state: Any, __: Any, model: Any, **___: Any) -> None:
        if state.global_step % EVERY and state.global_step < state.max_steps:
            return
        self.seconds += time.process_time() - self.began
        sizes = [sum(label >= 0 for label in example["labels"]) for example in self.examples]
        model.eval()
        losses = (model(**{key: torch.tensor([ids]) for key, ids in each.items()}).loss for each in self.examples)
        loss = sum(float(loss) * size for loss, size in zip(losses, sizes, strict=True)) / sum(sizes)
        model.train()
        self.curve.append({"step": state.global_step, "seconds": self.seconds, "valid_loss": loss})
        print(self.curve[-1], flush=True)
        self.began = time.process_time()


def trainers_curve(rows: Rows, valid: Rows) -> Curve:
    """It tunes every weight, at the rate and on the schedule that graftlm uses for that."""
    tokenizer, examples = prompted(rows, LM)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LM, dtype=torch.float32, config=fused(LM), **NO_HUB_KERNELS
    )
    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "train_sampling_strategy": "group_by_length"}
    settings |= {"learning_rate": 3e-4, "warmup_steps": 15, "weight_decay": 0.01}
    run = trainer(model, examples, transformers.DataCollatorForSeq2Seq(tokenizer), "cpu", **settings)
    run.add_callback(validation := Validation(prompted(valid, LM)[1]))
    run.train()
    return validation.curve


def our_curve(rows: Rows, valid: Rows, settings: dict[str, Any], out: Path) -> Curve:
    """It learns from the same texts as the Trainer, so none is grounded. All else is at its default."""
    seconds, update = [0.0], TrainStep.__call__

    def timed(*arguments: Any) -> Any:
        start, loss = time.process_time(), update(*arguments)
        seconds.append(seconds[-1] + time.process_time() - start)
        return loss

    same = {"lm": LM, "device": "cpu", "for_facts": False, "validate_every": EVERY, "summary_rows": 0}
    with mock.patch.object(TrainStep, "__call__", timed):
        model = graftlm.train(rows, "ref", out, valid=valid, **same | settings)
    history = model._model.record["stages"][0]["history"]
    return [{"step": at["step"], "seconds": seconds[at["step"]], "valid_loss": at["valid_loss"]} for at in history]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets that README.md here describes")
    parser.add_argument("--side", choices=("trainer", "graftlm"), help="run only this, and keep the other's curve")
    parser.add_argument("--set", action="append", default=[], help="a setting of graftlm, with its value as JSON")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    rows, valid = sample(e2e(args.data, "train"), ROWS), sample(e2e(args.data, "validation"), VALID_ROWS)
    settings = {key: json.loads(value) for key, _, value in (each.partition("=") for each in args.set)}
    curves = {} if args.side == "graftlm" else {"Trainer": trainers_curve(rows, valid)}
    with tempfile.TemporaryDirectory() as work:
        if args.side != "trainer":
            curves[" ".join(["graftlm", *args.set])] = our_curve(rows, valid, settings, Path(work, "model"))
        path = args.results / "race.json"
        write_record((json.loads(path.read_bytes()) if path.exists() else {}) | curves, path, models_in(Path(work)))


if __name__ == "__main__":
    main()
