"""Free text. The LM reads it, unless the column is given a pretrained encoder."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import model_validator

from graftlm.core.cells import Origin, spell
from graftlm.core.encoded import Encoded
from graftlm.core.pretrained import Reference
from graftlm.encoders.base import Encoder, encoders
from graftlm.encoders.blocks import spread
from graftlm.encoders.pretrained_text import PretrainedText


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

    spellable = takes_any_text = True

    @property
    def reads(self) -> bool:
        return self.options.model is None if self.options.read is None else self.options.read

    @property
    def projects(self) -> bool:
        return self.options.model is not None

    def parse(self, cell: Any, origin: Origin) -> str:
        return spell(cell)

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
