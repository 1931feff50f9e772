"""A small vision-language model that says whether a picture shows what a sentence claims.

It is too ready to agree, so its yes counts only if the picture also makes the sentence's words likelier.
"""

import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig

from graftlm.core.hardware import autocast
from graftlm.core.messages import GraftError, warn
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.lm.incremental import Prefill
from graftlm.lm.kv_cache import SourceKV
from graftlm.lm.media import with_media
from graftlm.lm.probe import load_lm
from graftlm.lm.tokenizer import Template, Tokenizer, make_frame
from graftlm.lm.towers import open_tower, sense_of
from graftlm.model.tower_cache import CachedTower
from graftlm.verdict.judges.choice import DEFAULT_JUDGES, Judges

DESCRIBE, ASK = "Describe the picture in one sentence.", 'Is "{}" true of the picture? Answer yes or no.'
MOST_PICTURES, MAX_TOKENS = 4, 100
_loading = threading.Lock()


class View(NamedTuple):
    """All are in nats. A word's gain is by how much the picture raises its log-probability."""

    yes: float  # The log-odds against no.
    least_gain: float
    mean_gain: float


ENOUGH = View(yes=1.0, least_gain=-2.0, mean_gain=1.0)  # These were chosen on validation pictures.


class Sight:
    """It runs on the CPU, one sentence at a time."""

    def __init__(self, reference: Reference) -> None:
        if sense_of(reference.load(AutoConfig)) != "image":
            raise Unavailable(f"{reference.name!r} is no vision-language model.")
        self.tokenizer = Tokenizer(reference)
        self.tower, self.frame = open_tower(reference, self.tokenizer), make_frame(self.tokenizer, "text", None, True)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            self.lm = load_lm(
                reference, self.tokenizer.size, torch.float32, torch.device("cpu"), False, None, self.tower
            )
        self.cached, self._lock = CachedTower(self.tower, self.lm, reference), threading.Lock()
        self.cached.cache.grows = False  # A server's pictures must leave nothing on the disk.
        self.describing = Template(self.tokenizer, self.frame.replace(prompt=DESCRIBE))
        self._read = lru_cache(MOST_PICTURES)(self._read_picture)

    def __call__(self, picture: Any, sentence: str) -> View | None:
        """Returns None if the sentence is too long, or has no word of content."""
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        if len(ids := self.describing.target(sentence)) > MAX_TOKENS:
            return None
        prompt, start = self.describing.source({})[0], len(self.describing.opening)
        question = Template(self.tokenizer, self.frame.replace(prompt=ASK.format(sentence))).source({})[0]
        with self._lock, torch.inference_mode(), autocast(self.lm.device, self.cached.dtype):
            seen = self._read(picture)
            gains = self._logprobs(seen, prompt[start:], ids) - self._logprobs(None, prompt, ids)
            answer = self._logprobs(seen, question[start:], ids[:1])[0]
        words: list[tuple[str, float]] = []
        for text, gain in zip(self.tokenizer.token_texts(ids), gains[range(len(ids)), ids].tolist(), strict=True):
            before, so_far = words.pop() if words and text.isalpha() else ("", 0.0)
            words.append((before + text.strip().lower(), so_far + gain))
        content = [gain for word, gain in words if word.isalpha() and word not in ENGLISH_STOP_WORDS]
        yes, no = (float(answer[self.describing.target(word)[0]]) for word in ("Yes", "No"))
        return View(yes - no, min(content), sum(content) / len(content)) if content else None

    def _read_picture(self, picture: Any) -> SourceKV | None:
        ids = torch.tensor([[*self.describing.opening, *self.tower.tokens(picture)]])
        embeddings, layout = with_media(ids.tolist(), self.lm.embed(ids), [[self.cached.percept(picture)]])
        return Prefill(self.lm)(self.lm, embeddings, ids >= 0, media=layout)

    def _logprobs(self, seen: SourceKV | None, prompt: list[int], ids: list[int]) -> Tensor:
        tokens = torch.tensor([prompt + ids[:-1]])
        return self.lm.logits(self.lm(tokens, tokens >= 0, seen)[len(prompt) - 1 :]).float().log_softmax(-1)


def shows(pictures: Sequence[Any], sentence: str, judges: Judges = DEFAULT_JUDGES) -> bool:
    """Whether one of a row's first pictures shows the sentence."""
    if not (pictures and (reference := judges.reference("pictures"))):
        return False
    with _loading:
        sight = _load(reference)
    views = (sight(picture, sentence) for picture in pictures[:MOST_PICTURES]) if sight else ()
    return any(view and all(found > least for found, least in zip(view, ENOUGH, strict=True)) for view in views)


@cache
def _load(reference: Reference) -> Sight | None:
    try:
        return Sight(reference.pinned())
    except GraftError as error:
        warn(f"Pictures cannot support a text's claims. {error} GRAFTLM_PICTURE_CHECKER names the model.")
        return None
