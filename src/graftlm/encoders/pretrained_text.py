"""Text through a pretrained encoder such as BERT."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.core.pretrained import Reference
from graftlm.encoders.backbone import Backbone, Loaded
from graftlm.encoders.blocks import apply_to_rows
from graftlm.layers.mixing import LayerMix
from graftlm.media.cache import digest_of

USUAL_LIMIT = 512  # tokens, for a model that states none
MAX_LIMIT = 8192


@dataclass(frozen=True)
class _Text:
    text: str

    @property
    def digest(self) -> str:
        return digest_of(self.text.encode(errors="surrogatepass"))


class TextBackbone(Backbone):
    """A vector for each token. A long text goes in windows, each with the tokenizer's own first and last tokens."""

    what, example, input_names = "text", "google-bert/bert-base-uncased", ("input_ids",)

    def load_preprocessor(self) -> Any:
        from transformers import AutoTokenizer

        return self.source.load(AutoTokenizer)

    def load_network(self, config: Any) -> Any:
        from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING

        # For T5, that mapping has the encoder alone.
        return self.load_weights(config, MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), None))

    def blank(self) -> _Text:
        return _Text("a")

    def states(self, network: Any, ids: Tensor, mask: Tensor) -> Tensor:
        return network(input_ids=ids, attention_mask=mask).last_hidden_state

    def encode(self, loaded: Loaded, items: Sequence[_Text]) -> list[Tensor]:
        texts = [_windows(loaded, item.text) for item in items]
        windows = [window for text in texts for window in text]
        states: list[Tensor] = []
        for start in range(0, len(windows), self.batch_size):
            ids, mask = pad_ids(windows[start : start + self.batch_size], self.device)
            states += Encoded(self.states(loaded.network, ids, mask.long()), mask).rows()
        remaining = iter(states)
        return [torch.cat([next(remaining) for _ in text]) for text in texts]


def _windows(loaded: Loaded, text: str) -> list[list[int]]:
    tokenizer = loaded.preprocessor
    tokens = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    ids, added = tokens["input_ids"], tokens["special_tokens_mask"]
    if 0 not in added:  # the tokenizer dropped every character
        return [ids or [tokenizer.unk_token_id or 0]]
    first, last = added.index(0), len(ids) - added[::-1].index(0)
    positions = getattr(loaded.network.config, "max_position_embeddings", None) or USUAL_LIMIT
    # Where the tokenizer states no limit that fits, allow for RoBERTa, whose first two positions are reserved.
    limit = tokenizer.model_max_length if tokenizer.model_max_length <= positions else positions - 2
    room = min(limit, MAX_LIMIT) - first - (len(ids) - last)
    return [ids[:first] + ids[start : min(start + room, last)] + ids[last:] for start in range(first, last, room)]


class LayersBackbone(TextBackbone):
    """Its features are [S, layers, D]."""

    def states(self, network: Any, ids: Tensor, mask: Tensor) -> Tensor:
        return torch.stack(network(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states, 2)


class PretrainedText(nn.Module):
    """Record `backbone.reference` after construction, and give its name and revision when loading."""

    def __init__(
        self, model: str, revision: str | None, stored: Path | None, tune: bool, mix: bool, width: int
    ) -> None:
        super().__init__()
        kind, settings = (LayersBackbone, {"layers": "all"}) if mix else (TextBackbone, {})
        self.backbone = kind(Reference(model, revision), stored, tune, settings)
        *layers, features = self.backbone.feature_shape()
        if mix:
            self.projection = nn.Sequential(LayerMix(layers[0], elmo=True), nn.Linear(features, width, bias=False))
        else:
            self.projection = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width))

    def prepare(self, texts: Sequence[str]) -> None:
        self.backbone.prepare([_Text(text) for text in sorted(texts, key=len)])  # like lengths need little padding

    def forward(self, texts: Sequence[str]) -> Encoded:
        return Encoded.pad(apply_to_rows(self.projection, self.backbone([_Text(text) for text in texts])))
