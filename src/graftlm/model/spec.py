"""Everything about a model except its weights. A model folder stores it as JSON."""

from typing import Any, Literal

import pydantic

from graftlm.config.base import Settings
from graftlm.config.settings import Decoding, Dtype, Rounding, Task, Tune
from graftlm.core.records import Codec
from graftlm.facts.lexicon import Lexicon
from graftlm.lm.tokenizer import Frame
from graftlm.tables.recipe import Recipe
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
    fields: list[Field] = pydantic.Field(min_length=1)  # The targets.
    lexicons: dict[str, Lexicon]  # Each field that is a text has one. That of the longest comes first.
    calibrations: dict[str, Calibration] = {}  # By field.
    task: Task | None  # With None, it is inferred when the model trains further.
    task_is_given: bool = False  # Whether the user set it.
    columns: list[ColumnSpec]
    other_columns: list[str]  # The training table's other columns, which a new row may have without a warning.
    few_inputs: bool  # Whether each row is an example, even where inputs are equal.
    strip_html: bool
    lm: str
    lm_revision: str | None
    lm_stamp: str | None = None  # A digest of the weights of an LM in a local folder.
    lm_bits: Literal[4] | None = None
    quantize: Rounding | None = None  # How the LM is rounded on a CPU, unless the user says otherwise.
    dtype: Dtype
    tune: Tune
    lora_rank: int
    lora_on_mixers: bool = False  # Whether LoRA also adapts the last matrix of Granite's mixers.
    method: str
    method_options: dict[str, Any]
    frame: Frame
    max_source_tokens: int | None  # With None, no row is cut.
    whole_tokens: int | None = None  # If set, a row with more is read in pieces, which take this many positions.
    has_long_rows: bool = False  # Whether any training row was.
    max_target_tokens: int
    prefix_positions: int  # How much of the LM's context is kept for the encoders' vectors.
    decoding: Decoding
    picture_size: tuple[int, int] | None = None  # The width and height at which the LM's own tower gets pictures.
    recipe: Recipe
    constants: dict[str, str] = {}  # The value of each column that was left out as constant, but that the texts quote.
    judges: Judges = DEFAULT_JUDGES

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_target(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key != "target"}

    def as_json(self) -> dict[str, Any]:
        """Returns it as a folder stores it. `target` is there only for other programs that read the file."""
        return {"target": self.target} | self.model_dump(exclude={"judges": {"copies"}})

    @property
    def target(self) -> str:
        """The name of the first field, whose value is a result's `text`."""
        return self.fields[0].name

    @property
    def source_positions(self) -> int:
        """The most of the LM's context that a row's lines take."""
        return min(filter(None, (self.max_source_tokens, self.whole_tokens)))

    @property
    def given_task(self) -> Task | None:
        """An inferred task may be wrong, so only one that the user set decides the verdicts."""
        return self.task if self.task_is_given else None

    @property
    def codec(self) -> Codec:
        return Codec.of(self.fields)

    def is_constrained(self, settings: Decoding) -> bool:
        """Whether a search must be kept to rules, or to the form of a record."""
        return bool(settings.rules) or not self.codec.is_bare

    def warnings_for(self, settings: Decoding | None) -> list[str]:
        if self.frame.chat or not (settings and settings.prompt):
            return []
        fix = "Train with an instruction-tuned --lm, such as HuggingFaceTB/SmolLM2-360M-Instruct."
        return [f"This model's LM is not used as an instruction-tuned one, so it will hardly heed the prompt. {fix}"]

    @property
    def main_lexicon(self) -> Lexicon:
        """That of the longest text, which --must-state is about. A model that writes no text states nothing."""
        return next(iter(self.lexicons.values()), Lexicon(must_state=[]))

    @property
    def punctuated(self) -> dict[str, bool]:
        return {field.name: self.lexicons.get(field.name, self.main_lexicon).punctuated for field in self.fields}
