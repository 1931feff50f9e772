"""Everything about a model except its weights. A model folder stores it as JSON."""

from functools import cached_property
from typing import Any, Literal

from graftlm.config.base import Settings
from graftlm.config.settings import Decoding, Dtype, Tune
from graftlm.facts.lexicon import Lexicon
from graftlm.lm.tokenizer import Frame
from graftlm.tables.recipe import PLAIN, Recipe
from graftlm.tables.schema.fields import Field
from graftlm.verdict.calibration import Calibration
from graftlm.verdict.judges.choice import DEFAULT_JUDGES, Judges


class ColumnSpec(Settings):
    name: str
    kind: str
    options: dict[str, Any]
    stats: dict[str, Any] = {}  # What the encoder learned from the training values.
    optional: bool = False  # Whether some training rows left it empty.
    decimal_mark: str | None = None  # The decimal mark of a number column, if its training cells showed one.


class Spec(Settings):
    target: str  # Of several, the first.
    columns: list[ColumnSpec]
    other_columns: list[str]  # The training table's other columns, which a new row may have without a warning.
    few_inputs: bool  # Whether each row is an example, even where inputs are equal.
    strip_html: bool
    lm: str
    lm_revision: str | None
    lm_stamp: str | None = None  # A digest of the weights of an LM in a local folder.
    lm_bits: Literal[4] | None = None
    dtype: Dtype
    tune: Tune
    lora_rank: int
    method: str
    method_options: dict[str, Any]
    frame: Frame
    max_source_tokens: int
    max_target_tokens: int
    prefix_positions: int  # How much of the LM's context is kept for the encoders' vectors.
    decoding: Decoding
    lexicon: Lexicon | None = None  # Folders before format 4 have none.
    lora_experts: bool = False  # Whether LoRA also adapts a mixture's fused experts.
    picture_size: tuple[int, int] | None = None  # The width and height at which the LM's own tower gets pictures.
    recipe: Recipe = PLAIN
    constants: dict[str, str] = {}  # The value of each column that was left out as constant, but that the texts quote.
    fields: list[Field] = []  # The targets, unless there is only one and it is a text.
    lexicons: dict[str, Lexicon] = {}  # Those of the fields that are texts.
    judges: Judges = DEFAULT_JUDGES
    calibrations: dict[str, Calibration] = {}  # By target.

    @property
    def targets(self) -> list[Field]:
        return self.fields or [Field(name=self.target)]

    @property
    def punctuated(self) -> dict[str, bool]:
        return {field.name: self.lexicon_of(field.name).punctuated for field in self.targets}

    def lexicon_of(self, target: str) -> Lexicon:
        return self.lexicons.get(target) or self.lexicon_or_default

    @cached_property
    def lexicon_or_default(self) -> Lexicon:
        """A model without one must state every fact, unless its inputs only set the tone."""
        return self.lexicon or Lexicon(must_state=[] if self.few_inputs else None)
