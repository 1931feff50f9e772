"""Free text. The LM reads it, unless the column is given a pretrained encoder such as BERT."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from graftlm.core.cells import Origin, to_text
from graftlm.core.encoded import Encoded, pad_ids
from graftlm.core.pretrained import Reference
from graftlm.data.media.cache import digest_of
from graftlm.encoders.backbone import Backbone, Loaded
from graftlm.encoders.base import Encoder, encoders
from graftlm.encoders.layers import LayerMix, apply_to_rows, spread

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


@encoders.register("text")
class TextEncoder(Encoder):
    class Options(Encoder.Options):
        model: str | None = None
        """A pretrained text encoder, such as BERT."""
        revision: str | None = None
        """Its branch, tag or commit."""
        tune: bool = False
        """Whether it trains."""
        mix: bool = False
        """Take a learned mix of all its layers, as ELMo does, instead of the last."""
        read: bool | None = None
        """Whether the LM reads the text. By default it does when there is no `model`."""

        @model_validator(mode="after")
        def _has_a_way_in(self) -> Self:
            if self.model is None and (self.read is False or self.tune or self.mix):
                raise ValueError("A text column needs a model for read=false, tune=true or mix=true.")
            return self

    has_text_form = takes_any_text = True

    @property
    def reads(self) -> bool:
        return self.options.model is None if self.options.read is None else self.options.read

    @property
    def projects(self) -> bool:
        return self.options.model is not None

    def parse(self, cell: Any, origin: Origin) -> str:
        return to_text(cell)

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string"}

    def check(self) -> None:
        if self.options.model:
            Reference(self.options.model, self.options.revision).pinned()

    def build(self, width: int) -> None:
        name, revision = self.stats.get("model", self.options.model), self.stats.get("revision", self.options.revision)
        self.pretrained = PretrainedText(name, revision, self.stored, self.options.tune, self.options.mix, width)
        reference = self.pretrained.backbone.reference
        self.stats |= {"model": reference.name, "revision": reference.revision}

    def prepare(self, values: Sequence[str]) -> None:
        self.pretrained.prepare(values)

    def describe(self, values: Sequence[str]) -> dict[str, Any]:
        words = sorted(len(value.split()) for value in values) or [0]
        facts: dict[str, Any] = {"words": spread(words)}
        if self.projects:  # a word is seldom more than two tokens
            facts |= {"model": self.options.model, "encoder_tokens": 2 * sum(words), "slots": 2 * words[-1]}
        return facts

    def forward(self, values: Sequence[str]) -> Encoded:
        return self.pretrained(values)
