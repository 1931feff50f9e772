"""Every setting that is not a method's or an input kind's, with its default and its help."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args

from pydantic import Field, field_validator, model_validator

from graftlm.config.base import Settings
from graftlm.config.judging import JudgeChoice, Judging
from graftlm.config.rules import RULES, Rules
from graftlm.core.cells import to_text
from graftlm.core.errors import SettingError, choices

Own = TypeVar("Own", bound="OwnSettings")
Task = Literal["facts", "summary", "open"]
Tune = Literal["full", "lora", "frozen", "none"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Rounding = Literal["int8", "int4"]
Quantize = Literal[Rounding, "none"]
# What graftlm recognises in a table. `--as-is` turns each off.
Recognised = Literal[
    "shop", "chat", "nested", "packed", "spans", "media", "formats", "entities", "quotes", "columns", "duplicates",
    "ratings", "headings", "ids", "escapes",
]  # fmt: skip
RECOGNISED: tuple[str, ...] = get_args(Recognised)

DEFAULT_LM = "HuggingFaceTB/SmolLM2-135M"
# Steering sees to it that a text is complete, so a reward for length would only make it say things twice.
STEERED = {"steer": True, "beams": 8, "temperature": 0.0, "length_penalty": 0.6}
SHAPELESS = {"min_new_tokens": 0, "usual_tokens": 0, "sections": []}  # A text need not be like those of training.
MOST_NEW_TOKENS = 131072
FORM_TOKENS = 256  # A new pattern, schema or prompt gets room for at least this many.


class Reading(Settings):
    """How a table is read."""

    sheet: str | None = None
    """The sheet of an xlsx file."""
    encoding: str | None = None
    """The encoding of a text file, where the guess is wrong."""
    separator: str | None = None
    """The separator of a CSV file, where the guess is wrong."""
    header: list[str] = []
    """The names of the columns, as NAME,NAME..., for a file that has no header."""
    split: str | None = None
    """The split to read, where the data has several. By default train for training, and otherwise test."""
    where: str | None = None
    """Only the rows for which this holds, as in "price > 20 and colour in (red, blue)"."""
    media: str | None = None
    """The folder of the pictures or sounds. By default the table's folder and its subfolders are searched."""
    as_is: list[str] = []
    """What not to recognise: shop, chat, nested, packed, spans, media, formats, entities, quotes, columns,
    duplicates, ratings, headings, ids, escapes, or all. Repeatable."""
    download: bool = False
    """Fetch the URLs that cells hold."""
    skip_broken: bool = False
    """Skip and count rows with an unreadable cell, instead of stopping."""

    @field_validator("header", mode="before")
    @classmethod
    def _header_names(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
            return value
        names = [name.strip() for name in (names[0].split(",") if len(names) == 1 else names)]
        if "" in names or len(set(names)) < len(names):
            raise ValueError("Give each column a name of its own")
        return names

    @field_validator("as_is", mode="before")
    @classmethod
    def _recognised_names(cls, value: Any) -> Any:
        words = ["all"] if value is True else [value] if isinstance(value, str) else value or []
        names = {name.strip() for word in words for name in str(word).split(",")}
        if unknown := min(names - {*RECOGNISED, "all"}, default=None):
            raise ValueError(choices(unknown, [*RECOGNISED, "all"]).rstrip("."))
        return [name for name in RECOGNISED if names & {name, "all"}]

    def for_other_tables(self) -> Self:
        """Returns the settings without those that are about DATA alone, for a table such as --valid."""
        return self.replace(header=[], split=None, where=None)


class TrainFlags(JudgeChoice, Rules, Reading):
    """The training settings that have a flag of their own."""

    target: str | list[str] | None = None
    """A column to write, as COL or COL:KIND. Repeatable. A later one sees the earlier ones."""
    blank: list[str] = []
    """What a blank cell of several targets means, as empty, unknown or COL=either. By default it is inferred."""
    input: list[str] = []
    """An input column, as COL or COL:KIND. Repeatable. Without it, every other column is one."""
    kind: list[str] = []
    """One input's kind, as COL:KIND. Repeatable. Unlike --input, it leaves the other columns in."""
    ignore: list[str] = []
    """A column that is no input. Repeatable."""
    group: str | None = None
    """A column whose values are never split between training and validation. It is no input."""
    must_state: list[str] = []
    """A column that every text must state, or COL.KEY for a key inside its cells. Repeatable. By default, those that
    the training texts mostly state."""
    prompt: str | None = None
    """An instruction that the LM reads with each row. With one, the target's column may be blank or absent."""
    examples: int | None = Field(default=None, ge=0)
    """How many of the table's own rows the LM is shown before each new one. By default as many as help."""
    teacher: str | None = None
    """A model that writes the texts to learn from, where a row has none or its text says more than the row: a Hugging
    Face name or a folder, or with --teacher-url a model behind an API."""
    teacher_url: str | None = Field(default=None, exclude=True, repr=False)  # No dump has it, so nothing stores it.
    """An OpenAI-compatible API that serves the teacher. Rows and texts are sent there, with GRAFTLM_TEACHER_KEY."""
    task: Task | None = None
    """facts states a row's cells, summary condenses prose, and open needs no support. By default it is inferred."""
    as_text: bool = False
    """Give the LM every input as text only, with no learned vectors."""
    strip_html: bool = False
    """Remove HTML tags from the targets."""
    lm: str = DEFAULT_LM
    """The language model: a Hugging Face name or a folder. Without it, the data and the machine may choose another."""
    method: str = "psa"
    """How inputs reach the text: psa, prefix, context-attn, multi-input, repr, transformer, simple-fusion,
    shallow-fusion, deep-fusion, cold-fusion, noisy-channel or zero-shot."""
    tune: Literal["auto", Tune] = "auto"
    """Which of the LM's weights train: auto, full, lora, or frozen, which trains only new vectors. With none, nothing
    trains, and the LM only reads."""
    quantize: Literal["auto", Quantize] = "auto"
    """The form in which the LM trains and writes on a CPU: int8, int4 or none. auto trains a large LM in int8, and
    saves the fastest form whose validation loss is within 1% of the unrounded LM's."""
    epochs: int | None = Field(default=None, ge=1)
    """Passes over the data. By default it follows the number of rows."""
    steps: int | None = Field(default=None, ge=1)
    """Updates, instead of epochs."""
    minutes: float | None = Field(default=None, gt=0)
    """Fit the whole run into this time, with fewer updates where need be."""
    batch_size: int | None = Field(default=None, ge=1)
    """Rows in an update. By default it follows the number of rows."""
    lr: float | None = Field(default=None, gt=0)
    """Peak learning rate of the LM's weights, or of the new ones when the LM is frozen."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the split, the new weights and the order of rows."""
    max_source_tokens: int | None = Field(default=None, ge=1)
    """Longer inputs are cut. By default none are: a long row is read in pieces."""
    max_target_tokens: int | None = Field(default=None, ge=1)
    """Longer targets are cut. By default it follows the LM's context."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    from_: str | None = None
    """A model to train further. It decides the LM, the method and the inputs."""

    @field_validator("input", "kind", "ignore", "must_state", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return [f"{name}:{kind}" if kind else name for name, kind in value.items()]
        return [value] if isinstance(value, str) else value

    @field_validator("target", mode="before")
    @classmethod
    def _targets(cls, value: Any) -> Any:
        value = cls._as_list(value) if isinstance(value, dict) else value
        return (value[0] if len(value) == 1 else value or None) if isinstance(value, list | tuple) else value

    @field_validator("blank", mode="before")
    @classmethod
    def _meanings(cls, value: Any) -> Any:
        words = [f"{name}={word}" for name, word in value.items()] if isinstance(value, dict) else cls._as_list(value)
        if isinstance(words, list) and any(str(word).rpartition("=")[2] not in ("empty", "unknown") for word in words):
            raise ValueError("Give empty or unknown, or COL=empty or COL=unknown")
        return words

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("Both epochs and steps are set. Give either epochs or steps, not both.")
        return self

    @model_validator(mode="after")
    def _teacher_is_a_name(self) -> Self:
        if "://" in (self.teacher or ""):  # The name is stored, and an address must not be.
            raise ValueError("teacher is an address. Give that as teacher_url, and the model's name as teacher.")
        return self.only_with(bool(self.teacher), "teacher", "teacher_url")


class OwnSettings(Settings):
    """The base of the settings that a preparation or an objective declares in its own file. They have no flags."""

    def carried(self) -> list[str]:
        """Returns the columns that are to be no inputs, and whose texts are wanted in `Example.carried`."""
        return []


class TrainSettings(TrainFlags):
    """All training settings, except those that belong to one method."""

    lm_revision: str | None = None
    """A branch, tag or commit of the LM."""
    chat: bool = True
    """Use the LM's chat template. By default a base LM's is not used."""
    new_lr: float | None = Field(default=None, gt=0)
    """Peak learning rate of the new weights. By default 5e-4, or lr if that is higher or the LM is frozen."""
    encoder_lr: float = Field(default=2e-5, gt=0)
    """Peak learning rate of pretrained encoders that are tuned."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's decay, on matrices."""
    warmup: float = Field(default=0.06, ge=0, lt=1)
    """Share of the updates over which the rate rises."""
    schedule: Literal["linear", "triangular", "inverse-root"] = "linear"
    """How the rate then falls: to 0, to a 32nd of its peak, or with the root of the step."""
    layer_decay: float | None = Field(default=None, ge=1)
    """Each of the LM's blocks, with the new weights in it, learns this many times slower than what is above it.
    The last norm and a copy head learn at lr. Unless lean is given, tune auto then tunes a small LM whole."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """Share of each target token's probability that the loss spreads over the vocabulary."""
    adam_beta2: float = Field(default=0.999, gt=0, lt=1)
    """AdamW's decay of squared gradients."""
    adam_eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    max_gradient_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm; 0 is off."""
    lm_dropout: float | None = Field(default=None, ge=0, lt=1)
    """Replaces the dropout rates of an LM that trains."""
    unpaired_search: Literal["beam", "sample"] = "beam"
    """How back-translation writes synthetic rows."""
    unpaired_beams: int = Field(default=4, ge=1, le=1024)
    """The width of its beam search."""
    unpaired_tag: bool = True
    """Whether synthetic inputs start with a reserved token."""
    unpaired_rounds: int = Field(default=1, ge=1)
    """Above 1, each direction's newest model writes the other's synthetic rows again."""
    unpaired_upsample: int | None = Field(default=None, ge=1)
    """How often an epoch has each real pair. By default, about as many real pairs as synthetic ones."""
    for_facts: bool = True
    """Where texts must state columns: read those only as text, ground the texts, keep the weights that state the most,
    and steer."""
    ground: bool | None = None
    """Leave out the sentences that no input supports, and the cells that their text omits. It follows for_facts."""
    teach: bool | None = None
    """Train on with the model's own verified texts. By default, only if the stored decoding is not steered."""
    try_decoding: bool = True
    """Choose the search for open texts, summaries and long texts by writing some for validation rows."""
    taught_rows: int | None = Field(default=None, ge=1)
    """The most rows that a teacher writes for. By default 1,000, or 160 if it runs on this machine's CPU."""
    null_share: float = Field(default=0.1, ge=0, le=1)
    """Share of training rows that lose all inputs, which teaches the null source for guidance.
    At 1, the validation rows lose them too."""
    rename_share: float = Field(default=0.2, ge=0, le=1)
    """Share of a name column's cells that get a made-up value, in the target too, which teaches copying."""
    valid_share: float = Field(default=0.1, ge=0, lt=1)
    """Share of the rows held out for validation, 1,000 rows at most."""
    validate_every: int | None = Field(default=None, ge=1)
    """Updates between validations. By default an epoch, or a tenth of a long run."""
    patience: int = Field(default=3, ge=1)
    """Stop after this many validations without a new best. Unless it is given, a clear rise stops sooner."""
    summary_rows: int = Field(default=100, ge=0)
    """Examples that are scored when training ends; 0 skips that. By default fewer if the rows are long."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward pass, by default as fits the memory. A larger batch is accumulated, to the same update."""
    gradient_checkpointing: bool = False
    """Recompute the LM's activations, to save memory. By default only if a row would not fit otherwise."""
    shard: bool = False
    """With several processes, divide a fully tuned LM's gradients and optimiser state among them (FSDP2).
    Unless lean is given, tune auto then tunes a small LM whole."""
    lm_bits: Literal[4] | None = None
    """Keep the LM's matrices in 4 bits, under LoRA or frozen."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Updates between checkpoints. By default five minutes."""
    log_with: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Where losses are logged."""
    log_dir: str = "runs"
    """The folder of TensorBoard's logs."""
    precision: Dtype = "auto"
    """The type of matrix products in training. auto takes 16 bits where the hardware multiplies them natively."""
    dtype: Dtype = "auto"
    """The type that the LM's weights are kept in. Weights are float32 while they train. auto takes float32
    with precision=float32, for a fully tuned LM and for a small one on a CPU, and otherwise the hardware's 16 bits."""
    lean: bool | None = None
    """Whether tune auto gives a small LM LoRA in its upper layers. By default it does, except on CUDA."""
    tune_layers: int | None = Field(default=None, ge=1)
    """Tune only this many of the LM's upper layers. The lower ones then need no backward pass."""
    whole_tokens: int | None = Field(default=None, ge=1)
    """Longer inputs are read in pieces. By default 4,096, or 8,192 with tune none, if the LM's context allows."""
    lora_rank: int = Field(default=16, ge=1)
    """Rank of the LoRA matrices."""
    perceive: bool = True
    """Whether the LM's own tower and transcripts of speech are used where a column's options leave that open."""
    self_contained: bool = False
    """Copy frozen pretrained weights into the model folder, instead of naming them."""
    columns: dict[str, dict[str, Any]] = {}
    """Encoder options by column."""
    kinds: dict[str, dict[str, Any]] = {}
    """Encoder options by kind."""
    decoding: dict[str, Any] = {}
    """Decoding defaults to store, over those chosen from the data."""
    own: dict[type[OwnSettings], OwnSettings] = Field(default={}, exclude=True)  # `parse_settings` fills it in.

    def of(self, kind: type[Own]) -> Own:
        return cast(Own, self.own.get(kind) or kind())

    @property
    def carried(self) -> list[str]:
        return [name for own in self.own.values() for name in own.carried()]

    @field_validator("log_with", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if self.decoding.get("prompt"):
            raise ValueError("decoding.prompt is for one run, and is not stored. Give the model's own as --prompt.")
        return self

    @model_validator(mode="after")
    def _bits_stay_fixed(self) -> Self:
        if self.quantize in get_args(Rounding) and self.tune == "full":
            raise ValueError("Rounded weights cannot be tuned. Drop quantize, or use tune lora.")
        if self.lm_bits and self.tune == "full":
            raise ValueError("Weights in 4 bits cannot be tuned. Drop lm_bits, or use tune lora.")
        return self


class Decoding(Rules):
    """How text is searched for. A model stores its own defaults for these."""

    prompt: str = ""
    """An instruction to add for this run, such as a tone or a length. The stored stops and steering then give way,
    and a text may be twice as long."""
    n: int = Field(default=1, ge=1, le=1024)
    """Candidates for each row."""
    beams: int = Field(default=1, ge=1, le=1024)
    """Width of the beam search; 1 is greedy."""
    temperature: float = Field(default=0.0, ge=0)
    """Sampling temperature; 0 means no sampling."""
    top_k: int = Field(default=0, ge=0)
    """Sample among this many likeliest tokens; 0 is all. It turns sampling on."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability. It turns sampling on."""
    guidance: float = Field(default=1.0, ge=0)
    """Above 1, follow the inputs more strongly; 0 ignores them."""
    min_new_tokens: int = Field(default=0, ge=0)
    """Do not stop before this many tokens."""
    max_new_tokens: int = Field(default=256, ge=1, le=MOST_NEW_TOKENS)
    """Stop after this many tokens."""
    usual_tokens: int = Field(default=0, ge=0)
    """Beyond this many tokens, a text gets ever likelier to end; 0 is off."""
    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    """A beam's score is divided by its length to this power."""
    no_repeat_ngram: int = Field(default=0, ge=0)
    """Never write the same run of this many tokens twice; 0 is off."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """Multiplies the log-probability of tokens already written."""
    loop_penalty: float = Field(default=0.0, ge=0, le=100)
    """What a token pays for repeating a run of the text. It grows with the run; 0 is off."""
    sections: list[Annotated[str, Field(pattern=r"^[^\n]*\pL[^\n]*$", max_length=61)]] = Field(
        default=[], max_length=50
    )
    """A heading that a text must have. Where the text would end without it, it is written. Repeatable."""
    map_reduce: bool = False
    """Summarise each part of a row that takes over half of the LM's context, and write from those summaries. A
    dialogue, a row that is cut and a model with several targets are not divided."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """End the text before this string. Repeatable."""
    max_sentences: int = Field(default=0, ge=0)
    """End the text after this many sentences or lines; 0 is off."""
    steer: bool = False
    """Steer the beam search to state every fact of the row, and no other."""
    check: bool = False
    """Give each text a verdict with its problems, and prefer a text that passes."""
    trim: bool = False
    """Leave out the sentences that the inputs do not support. A text that loses much is written again."""
    openings: list[Annotated[str, Field(max_length=100)]] = Field(default=[], max_length=100)
    """First words that take turns to be favoured, so that a table's texts start in different ways. Repeatable."""
    worn: list[Annotated[str, Field(max_length=100)]] = Field(default=[], max_length=100)
    """A word that is made less likely, since the LM would put it in most texts. Repeatable."""
    seed: int | None = Field(default=None, ge=0)
    """Makes sampling repeatable."""

    @field_validator("prompt")
    @classmethod
    def _as_text(cls, value: str) -> str:
        return to_text(value)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.beams > 1 and self.temperature > 0:
            raise ValueError("Beam search does not sample. Give either beams above 1 or a temperature above 0.")
        if "max_new_tokens" in self.model_fields_set and self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens ({self.max_new_tokens}). Lower it."
            )
        return self

    @property
    def width(self) -> int:
        """The number of rows that a search holds for each example."""
        return max(self.beams, self.n)

    @property
    def has_beams(self) -> bool:
        """Several candidates without a temperature are the best beams."""
        return self.temperature == 0 and self.width > 1

    @property
    def steers(self) -> bool:
        """Greedy search and sampling have no beams to steer."""
        return self.steer and self.has_beams

    @property
    def judges(self) -> bool:
        """Whether a judge chooses among whole texts. Only `check` also adds its verdicts to a table."""
        return self.check or self.trim

    @property
    def has_stops(self) -> bool:
        """Whether the text itself, and not only its tokens, can end it."""
        return bool(self.stop or self.max_sentences)

    def overridden(self, changes: Mapping[str, Any], prefix: str = "") -> "Decoding":
        """Returns these defaults with a caller's `changes`. A default that contradicts a change gives way to it."""
        asked = Decoding.parse({key: value for key, value in changes.items() if value is not None}, prefix)
        if asked.beams > 1 and (asked.top_k > 0 or asked.top_p < 1):
            raise SettingError("Beam search does not sample.", "Give either beams above 1, or top_k and top_p.")
        explicit = {key: value for key, value in asked.explicit().items() if key not in RULES}
        yielding: dict[str, Any] = {}
        has_form = any(asked.pattern) or any(asked.schema)
        if has_form:  # These defaults suit the training texts, and not a new form.
            yielding |= {"stop": [], "max_sentences": 0, "no_repeat_ngram": 0, "loop_penalty": 0} | SHAPELESS
            yielding["map_reduce"] = False
        least = FORM_TOKENS if has_form else 0
        if asked.prompt:  # It may ask for a longer or a shorter text than those of training.
            least = min(max(FORM_TOKENS, 2 * self.max_new_tokens), MOST_NEW_TOKENS)
            yielding |= {"stop": [], "max_sentences": 0, "openings": []} | SHAPELESS
            yielding |= {"steer": False, "length_penalty": 1.0} if self.steer and not asked.steer else {}
        if explicit.get("check") is False:
            yielding["trim"] = False
        if "beams" in explicit:
            yielding["temperature"] = 0.0
        if asked.steer and not self.has_beams:
            yielding |= STEERED
        if asked.top_k > 0 or asked.top_p < 1:
            yielding["temperature"] = self.temperature or 1.0
        if explicit.get("temperature", yielding.get("temperature")):
            yielding["beams"] = 1
        if asked.max_sentences or asked.stop or any(asked.max_chars):
            yielding |= {"sections": []}
        if "max_new_tokens" in explicit:
            yielding.setdefault("min_new_tokens", min(self.min_new_tokens, asked.max_new_tokens))
        else:
            yielding["max_new_tokens"] = max(self.max_new_tokens, asked.min_new_tokens, least)
        result = self.replace(**(yielding | explicit)).with_rules(asked.rules)
        if asked.steer and not result.steers:
            raise SettingError(
                "Only beam search can be steered.", "Give beams above 1 and no temperature, or drop steer."
            )
        return result


class Running(Judging):
    """How a loaded model runs, and how its texts are judged."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: Dtype | None = None
    """The type of the LM's weights, instead of the one that they were saved for."""
    quantize: Quantize | None = None
    """int8 or int4 rounds the LM's weights, for speed and memory on a CPU. none does not. By default as was saved."""
    engine: Literal["auto", "plain", "static", "compiled"] = "auto"
    """auto takes the fastest tested path. Or plain, static (in CUDA graphs on a GPU) or compiled."""
    lm: str | None = None
    """The folder that the model's base LM has moved to. It must hold the LM that the model was trained on."""
