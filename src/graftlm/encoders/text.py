"""The input kind for free text. The LM reads it, unless the column is given a pretrained encoder such as BERT."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn
from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, AutoTokenizer

from graftlm.core.cells import Origin, digest_of, to_text
from graftlm.core.encoded import Encoded
from graftlm.core.pretrained import Reference
from graftlm.encoders.backbone import Backbone, BackboneBatch, Loaded
from graftlm.encoders.base import Encoder, encoders
from graftlm.encoders.layers import LayerMix, apply_to_rows, min_mean_max

USUAL_LIMIT = 512  # The tokens in a window, for a model that states no limit.
MAX_LIMIT = 8192
TOKENS_PER_WORD = 2  # For estimates. A word seldom has more.


class _Text(str):
    @property
    def digest(self) -> str:
        return digest_of(self.encode(errors="surrogatepass"))


class TextBackbone(Backbone):
    """Gives a vector for each token, or with the setting `layers`, one from each layer: [S, layers, D]."""

    what, example, input_names = "text", "google-bert/bert-base-uncased", ("input_ids",)

    def load(self, config: Any) -> Loaded:
        network_class = MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), None)  # For T5, this is the encoder alone.
        return Loaded(self.load_weights(config, network_class), self.source.load(AutoTokenizer))

    def blank(self) -> _Text:
        return _Text("a")

    def preprocess(self, loaded: Loaded, item: _Text) -> list[Tensor]:
        """Cuts the text's ids into windows that fit the network, each with the tokenizer's first and last tokens."""
        network, tokenizer = loaded
        tokens = tokenizer(str(item), return_special_tokens_mask=True, verbose=False)
        ids, added = tokens["input_ids"], tokens["special_tokens_mask"]
        if 0 not in added:  # The tokenizer dropped every character.
            return [torch.tensor(ids or [tokenizer.unk_token_id or 0])]
        first, last = added.index(0), len(ids) - added[::-1].index(0)
        positions = getattr(network.config, "max_position_embeddings", None) or USUAL_LIMIT
        # Where the tokenizer states no limit that fits, allow for RoBERTa, whose first two positions are reserved.
        limit = tokenizer.model_max_length if tokenizer.model_max_length <= positions else positions - 2
        room = min(limit, MAX_LIMIT) - first - (len(ids) - last)
        starts = range(first, last, room)
        return [torch.tensor(ids[:first] + ids[start : min(start + room, last)] + ids[last:]) for start in starts]

    def encode(self, network: Any, inputs: Iterable[list[Tensor]]) -> list[Tensor]:
        texts, all_layers = list(inputs), "layers" in self.settings
        windows = [window for text in texts for window in text]
        rows: list[Tensor] = []
        for start in range(0, len(windows), self.batch_size):
            ids = Encoded.pad(windows[start : start + self.batch_size])
            output = network(input_ids=ids.states, attention_mask=ids.mask.long(), output_hidden_states=all_layers)
            states = torch.stack(output.hidden_states, 2) if all_layers else output.last_hidden_state
            rows += Encoded(states, ids.mask).rows()
        remaining = iter(rows)
        return [torch.cat([next(remaining) for _ in text]) for text in texts]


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

    values_are, has_text_form, takes_values_lazily = "text", True, True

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
        settings = {"layers": "all"} if self.options.mix else {}
        backbone = TextBackbone(Reference(name, revision), self.stored, self.options.tune, settings)
        *layers, features = backbone.feature_shape()
        if self.options.mix:
            projection = nn.Sequential(LayerMix(layers[0], elmo=True), nn.Linear(features, width, bias=False))
        else:
            projection = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width))
        self.pretrained: Any = nn.ModuleDict({"backbone": backbone, "projection": projection})
        self.stats |= {"model": backbone.reference.name, "revision": backbone.reference.revision}

    def prepare(self, values: Sequence[str]) -> None:
        # Texts of like length need little padding.
        self.pretrained.backbone.prepare([_Text(text) for text in sorted(values, key=len)])

    def describe(self, values: Sequence[str]) -> dict[str, Any]:
        words = [len(value.split()) for value in values]
        facts: dict[str, Any] = {"words": min_mean_max(words)}
        if self.projects:
            facts |= {"model": self.options.model, "encoder_tokens": TOKENS_PER_WORD * sum(words)}
        return facts

    def expected_vector_count(self, values: Sequence[str]) -> int | None:
        return TOKENS_PER_WORD * max((len(value.split()) for value in values), default=0) if self.projects else None

    def collate_column(self, values: Sequence[str]) -> BackboneBatch:
        return self.pretrained.backbone.collate([_Text(text) for text in values])

    def forward(self, batch: BackboneBatch) -> Encoded:
        return Encoded.pad(apply_to_rows(self.pretrained.projection, self.pretrained.backbone(batch)))
