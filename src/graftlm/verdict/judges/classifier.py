"""Judges that classify a pair of texts: entailment models, and checkers with two classes."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from graftlm.core.hardware import fast_dtype
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.core.threads import on_free_cores
from graftlm.verdict.judges.base import Judgement, Pair
from graftlm.verdict.judges.deberta import PackedDeberta, is_deberta_v3

MAX_TOKENS, MARKS = 512, 4  # The marks open, separate and close a pair.
BATCH_PAIRS = 16


class Classifier:
    def __init__(self, reference: Reference, device: torch.device) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            model = reference.load_model(AutoModelForSequenceClassification, dtype=fast_dtype(device))
            self.model, self.tokenizer = model.to(device).eval(), reference.load(AutoTokenizer)
            self.longest = min(MAX_TOKENS, self.tokenizer.model_max_length)
            self.packed = PackedDeberta(model, self.longest) if is_deberta_v3(model.config) else None
        self.capacity, self._lock = self.longest - MARKS, threading.Lock()
        classes = {name.lower(): index for index, name in model.config.id2label.items()}
        if "entailment" not in classes:
            raise Unavailable(f"{reference.name!r} does not have the class entailment.")
        self.classes = [classes[name] for name in ("entailment", "contradiction") if name in classes]

    def length(self, text: str) -> int:
        with self._lock:
            return len(self._tokens(text, add_special_tokens=False)["input_ids"])

    def __call__(self, pairs: Sequence[Pair]) -> list[Judgement | None]:
        judgements: list[Judgement | None] = [None] * len(pairs)
        with self._lock, torch.inference_mode(), on_free_cores():
            encoded = [self._tokens(*pair) for pair in pairs]
            fitting = [index for index, pair in enumerate(encoded) if len(pair["input_ids"]) <= self.longest]
            for start in range(0, len(fitting), BATCH_PAIRS):
                batch = fitting[start : start + BATCH_PAIRS]
                probabilities = self._logits([encoded[index] for index in batch]).double().softmax(1)
                for index, row in zip(batch, probabilities[:, self.classes].tolist(), strict=True):
                    judgements[index] = Judgement(*row)
        return judgements

    def _tokens(self, *texts: str, add_special_tokens: bool = True) -> dict[str, list[int]]:
        """A text that spells a special token stays text."""
        return self.tokenizer(*texts, add_special_tokens=add_special_tokens, split_special_tokens=True, verbose=False)

    def _logits(self, pairs: Sequence[dict[str, list[int]]]) -> Tensor:
        if self.packed:
            return self.packed([pair["input_ids"] for pair in pairs]).cpu()
        return self.model(**self.tokenizer.pad(pairs, return_tensors="pt").to(self.model.device)).logits.cpu()
