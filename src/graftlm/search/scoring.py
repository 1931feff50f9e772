"""The log-probabilities of target tokens, computed a chunk of logits at a time."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from graftlm.core.encoded import send_ids
from graftlm.core.errors import ModelError
from graftlm.core.hardware import at_least_float32
from graftlm.search.interface import Prediction, Targets

CHUNK_LOGITS = 1 << 25  # 128 MB in float32


class NotNumbers(ModelError):
    def __init__(self, *_: object) -> None:  # Unpickling passes the message back in.
        fault = "The model's scores are not numbers (NaN), as when half precision overflows."
        super().__init__(fault, "Use float32 as dtype.")


def require_numbers(scores: Tensor) -> None:
    if scores.isnan().any():
        raise NotNumbers


def token_logprobs(prediction: Prediction, targets: Targets, vocabulary_size: int, smoothing: float = 0.0) -> Tensor:
    """Returns [M]. With gradients, only the last chunk's logits are kept, and the others are computed again."""

    def score(labels: Tensor, *features: Tensor) -> Tensor:
        logits = at_least_float32(prediction.head(*features))
        return -functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)

    labels = send_ids([token for row in targets.ids for token in row], prediction.features[0].device)
    size = max(1, CHUNK_LOGITS // vocabulary_size)
    sizes = [part for part in (len(labels) % size, *[size] * (len(labels) // size)) if part]  # The short one leads.
    *early, last = zip(*(tensor.split(sizes) for tensor in (labels, *prediction.features)), strict=True)
    recompute = torch.is_grad_enabled()
    scores = [checkpoint(score, *chunk, use_reentrant=False) if recompute else score(*chunk) for chunk in early]
    return torch.cat([*scores, score(*last)])


def per_token(totals: Tensor, targets: Targets) -> Tensor:
    """Shares each target's total [N] equally among its tokens, and returns [M]."""
    lengths = torch.tensor([len(row) for row in targets.ids], device=totals.device)
    return (totals / lengths).repeat_interleave(lengths)


def log_softmax(logits: Tensor) -> Tensor:
    return at_least_float32(logits).log_softmax(-1)
