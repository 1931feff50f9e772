"""Judges that classify a pair of texts: entailment models, and checkers with two classes."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graftlm.core.encoded import in_batches
from graftlm.core.hardware import fast_dtype
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.core.threads import on_free_cores
from graftlm.verdict.judges.base import Judgement, Pair, TextJudge
from graftlm.verdict.judges.choice import name_of
from graftlm.verdict.judges.deberta import PackedDeberta, is_deberta_v3, kernel_for, take_weights

MAX_TOKENS, MARKS = 512, 4  # The marks open, separate and close a pair.
BATCH_PAIRS = 16
CPU_TOKENS = 1024  # A larger batch takes more memory, and is no faster on a CPU.

# These checkers' classes have no names: the first is "unsupported", and the second "supported". So they are known
# by a word of their own name and by their architecture. Their inputs are those of their authors' code.
CHECKERS = {"minicheck": ("deberta-v2", "roberta", "t5"), "factcg": ("deberta-v2",)}
FACTCG = (
    '{}\n\nChoose your answer: based on the paragraph above can we conclude that "{}"?\n\n'
    "OPTIONS:\n- Yes\n- No\nI think the answer is "
)
T5_PREFIX, T5_ANSWERS = "predict: ", [3, 209]  # MiniCheck's T5 answers with its first token.

Encoding = dict[str, list[int]]


def _checker(reference: Reference, config: Any) -> str:
    name = name_of(reference).casefold()
    for checker, architectures in CHECKERS.items():
        if checker in name and config.model_type in architectures and config.num_labels == 2:
            return checker
    raise Unavailable(
        f"{reference.name!r} cannot judge, because none of its classes is named entailment.",
        "Name an entailment model, or a MiniCheck or FactCG classifier, whose folder must have that word in its name.",
    )


class Classifier(TextJudge):
    def __init__(self, reference: Reference, device: torch.device) -> None:
        from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

        config = reference.load(AutoConfig)
        classes = {name.lower(): index for index, name in config.id2label.items()}
        self.checker = None if "entailment" in classes else _checker(reference, config)
        self.classes = [1] if self.checker else [classes[c] for c in ("entailment", "contradiction") if c in classes]
        self.writes = bool(self.checker) and config.is_encoder_decoder
        loader = AutoModelForSeq2SeqLM if self.writes else AutoModelForSequenceClassification
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
            self.tokenizer = reference.load(AutoTokenizer)  # It comes first, since making it takes memory for a while.
            is_mapped = is_deberta_v3(config) and device.type == "cpu"
            model = reference.load_model(loader, config, dtype="auto" if is_mapped else fast_dtype(device))
            if is_mapped:
                take_weights(model, reference, fast_dtype(device), kernel_for(config))
            self.model = model.to(device).eval()
            self.longest = min(MAX_TOKENS, self.tokenizer.model_max_length)
            self.packed = PackedDeberta(model, self.longest) if is_deberta_v3(model.config) else None
        self._spellings = {
            token: self.tokenizer(" ".join(self.tokenizer.decode([token])), add_special_tokens=False)["input_ids"]
            for token in set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}
        }
        frame = len(self._encode(Pair("", ""))["input_ids"]) if self.checker else 0
        self.capacity, self._lock = self.longest - frame - MARKS, threading.Lock()

    def length(self, text: str) -> int:
        with self._lock:
            return len(self._tokens(text, add_special_tokens=False)["input_ids"])

    def __call__(self, pairs: Sequence[Pair]) -> list[Judgement | None]:
        judgements: list[Judgement | None] = [None] * len(pairs)
        with self._lock, torch.inference_mode(), on_free_cores():
            encoded = [self._encode(pair) for pair in pairs]
            fitting = [index for index, pair in enumerate(encoded) if len(pair["input_ids"]) <= self.longest]

            def judge(batch: list[int]) -> None:
                probabilities = self._logits([encoded[fitting[place]] for place in batch]).cpu().double().softmax(1)
                for place, row in zip(batch, probabilities[:, self.classes].tolist(), strict=True):
                    if math.isfinite(sum(row)):  # float16 may overflow.
                        judgements[fitting[place]] = Judgement(*row)

            device, costs = self.model.device, [len(encoded[index]["input_ids"]) for index in fitting]
            budget = CPU_TOKENS if device.type == "cpu" else BATCH_PAIRS * MAX_TOKENS
            in_batches(judge, costs, budget, BATCH_PAIRS, device)
        return judgements

    def _encode(self, pair: Pair) -> Encoding:
        if self.checker == "factcg":
            return self._tokens(FACTCG.format(*pair))
        if self.checker == "minicheck":  # It reads one text, in which the end token separates the two.
            evidence = self._tokens(T5_PREFIX * self.writes + pair.evidence)["input_ids"]
            claim = self._tokens(pair.claim, add_special_tokens=False)["input_ids"]
            return {"input_ids": [*evidence, *claim, self.tokenizer.eos_token_id]}
        return self._tokens(*pair)

    def _tokens(self, *texts: str, add_special_tokens: bool = True) -> Encoding:
        """A text that spells a special token stays text.

        A unigram vocabulary has those tokens among its pieces, and finds them even so. They are then spelled out.
        """
        options = {"split_special_tokens": True, "return_special_tokens_mask": True, "verbose": False}
        found = dict(self.tokenizer(*texts, add_special_tokens=add_special_tokens, **options))
        pieces = [
            [token] if is_mark else self._spellings.get(token, [token])
            for token, is_mark in zip(found.pop("input_ids"), found.pop("special_tokens_mask"), strict=True)
        ]
        rest = {key: [value for value, piece in zip(found[key], pieces, strict=True) for _ in piece] for key in found}
        return {"input_ids": [token for piece in pieces for token in piece], **rest}

    def _logits(self, pairs: Sequence[Encoding]) -> Tensor:
        if self.packed:
            return self.packed([pair["input_ids"] for pair in pairs])
        inputs = self.tokenizer.pad(pairs, return_tensors="pt").to(self.model.device)
        if self.writes:
            start = torch.zeros_like(inputs["input_ids"][:, :1])
            return self.model(**inputs, decoder_input_ids=start).logits[:, 0].cpu()[:, T5_ANSWERS]
        return self.model(**inputs).logits
