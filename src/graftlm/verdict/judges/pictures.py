"""The judge of pictures: a model of the SigLIP family, which gives the probability that a caption fits a picture."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from graftlm.core.hardware import fast_dtype
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.core.threads import on_free_cores
from graftlm.media.pictures import Picture
from graftlm.verdict.judges.base import Judgement, Pair

BATCH_PAIRS = 16
REMEMBERED_PICTURES = 1024  # A row's candidates share its pictures. Only their vectors are kept, and only in memory.


class PictureJudge:
    def __init__(self, reference: Reference, device: torch.device) -> None:
        from transformers import AutoConfig, PreTrainedTokenizerFast, SiglipImageProcessorPil, SiglipModel

        if (config := reference.load(AutoConfig)).model_type != "siglip":
            raise Unavailable(f"{reference.name!r} is no SigLIP model of a fixed resolution.")
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            self.model = reference.load_model(SiglipModel, config, dtype=fast_dtype(device)).to(device).eval()
        self.tokenizer = reference.load(PreTrainedTokenizerFast)  # SigLIP's own class needs sentencepiece.
        self.preprocessor = reference.load(SiglipImageProcessorPil)
        self.longest = config.text_config.max_position_embeddings
        self._vectors, self._lock = dict[str, Tensor](), threading.Lock()

    def __call__(self, pairs: Sequence[Pair]) -> list[Judgement | None]:
        judgements: list[Judgement | None] = [None] * len(pairs)
        with self._lock, torch.inference_mode(), on_free_cores():
            readable = [(index, ids) for index, pair in enumerate(pairs) if (ids := self._tokens(pair.claim))]
            for start in range(0, len(readable), BATCH_PAIRS):
                indices, tokens = zip(*readable[start : start + BATCH_PAIRS], strict=True)
                claims = self.model.text_model(torch.tensor(tokens, device=self.model.device)).pooler_output
                cosines = (normalize(claims.float()) * self._see([pairs[index].evidence for index in indices])).sum(1)
                logits = cosines * self.model.logit_scale.float().exp() + self.model.logit_bias.float()
                for index, supported in zip(indices, logits.cpu().double().sigmoid(), strict=True):
                    judgements[index] = Judgement(float(supported)) if supported.isfinite() else None
        return judgements

    def _tokens(self, claim: str) -> list[int] | None:
        """It was trained on lower case, padded to the full length, with no mask. A special token starts with "<"."""
        ids = self.tokenizer(claim.lower().replace("<", " "), verbose=False)["input_ids"]
        if len(ids) > self.longest or self.tokenizer.unk_token_id in ids:
            return None
        return ids + [self.tokenizer.pad_token_id] * (self.longest - len(ids))

    def _see(self, pictures: Sequence[Picture]) -> Tensor:
        """Returns their unit vectors [B, D]."""
        if len(self._vectors) > REMEMBERED_PICTURES:
            self._vectors.clear()
        if new := {picture.digest: picture for picture in pictures if picture.digest not in self._vectors}:
            pixels = torch.cat([self._pixels(picture.load()) for picture in new.values()])
            seen = self.model.vision_model(pixels.to(self.model.device, self.model.dtype)).pooler_output
            self._vectors.update(zip(new, normalize(seen.float()), strict=True))
        return torch.stack([self._vectors[picture.digest] for picture in pictures])

    def _pixels(self, image: Image.Image) -> Tensor:
        """The preprocessor's guess of the channel axis is wrong for an image that is 1 or 3 pixels high."""
        images = [np.asarray(image).transpose(2, 0, 1)]
        return self.preprocessor(images=images, input_data_format="channels_first", return_tensors="pt")["pixel_values"]
