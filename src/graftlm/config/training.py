"""Settings of reading a table and of training on it."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from graftlm.config.base import Settings

Tune = Literal["full", "lora", "frozen"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class Reading(Settings):
    """How a table is read."""

    sheet: str | None = None
    """The sheet of an xlsx file."""
    encoding: str | None = None
    """The encoding of a text file, where the guess is wrong."""
    separator: str | None = None
    """The separator of a CSV file, where the guess is wrong."""
    download: bool = False
    """Fetch the URLs that cells hold."""
    skip_broken: bool = False
    """Skip and count rows with an unreadable cell, instead of stopping."""


class TrainFlags(Reading):
    """The training settings that have a flag of their own."""

    target: str | None = None
    """The column to write."""
    input: list[str] = []
    """An input column, as COL or COL:KIND. Repeatable. Without it, every other column is one."""
    kind: list[str] = []
    """One input's kind, as COL:KIND. Repeatable. Unlike --input, it leaves the other columns in."""
    ignore: list[str] = []
    """A column that is no input. Repeatable."""
    group: str | None = None
    """A column whose values are never split between training and validation. It is no input."""
    prompt: str | None = None
    """An instruction that the LM reads before each row."""
    as_text: bool = False
    """Give the LM every input as text only, with no learned vectors."""
    strip_html: bool = False
    """Remove HTML tags from the targets."""
    lm: str = "HuggingFaceTB/SmolLM2-135M"
    """The language model: a Hugging Face name or a folder."""
    method: str = "psa"
    """How inputs reach the text: psa, prefix, context-attn, multi-input, repr, transformer, simple-fusion,
    shallow-fusion, deep-fusion, cold-fusion, noisy-channel or zero-shot."""
    tune: Literal["auto"] | Tune = "auto"
    """Which of the LM's weights train: auto, full, lora or frozen."""
    epochs: int | None = Field(default=None, ge=1)
    """Passes over the data. By default it follows the number of rows."""
    steps: int | None = Field(default=None, ge=1)
    """Updates, instead of epochs."""
    batch_size: int | None = Field(default=None, ge=1)
    """Rows in an update. By default it follows the number of rows."""
    lr: float | None = Field(default=None, gt=0)
    """Peak learning rate of the LM's weights, or of the new ones when the LM is frozen."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the split, the new weights and the order of rows."""
    max_source_tokens: int | None = Field(default=None, ge=1)
    """Longer inputs are cut. By default it follows the LM's context."""
    max_target_tokens: int | None = Field(default=None, ge=1)
    """Longer targets are cut. By default it follows the LM's context."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    from_: str | None = None
    """A model to train further. It decides the LM, the method and the inputs."""

    @field_validator("input", "kind", "ignore", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return [f"{name}:{kind}" if kind else name for name, kind in value.items()]
        return [value] if isinstance(value, str) else value

    @field_validator("lm", "from_", "log_dir", mode="before", check_fields=False)  # log_dir is in the subclass.
    @classmethod
    def _as_name(cls, value: Any) -> Any:
        return str(value) if hasattr(value, "__fspath__") else value

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("Give either epochs or steps, not both.")
        return self


class TrainSettings(TrainFlags):
    """All training settings, except those that belong to one method."""

    lm_revision: str | None = None
    """A branch, tag or commit of the LM."""
    chat: bool = True
    """Use the LM's chat template, if it has one."""
    new_lr: float | None = Field(default=None, gt=0)
    """Peak learning rate of the new weights."""
    encoder_lr: float = Field(default=2e-5, gt=0)
    """Peak learning rate of pretrained encoders that are tuned."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's decay, on matrices."""
    warmup: float = Field(default=0.06, ge=0, lt=1)
    """Share of the updates over which the rate rises."""
    schedule: Literal["linear", "triangular", "inverse-root"] = "linear"
    """How the rate then falls: to 0, to a 32nd of its peak, or with the root of the step."""
    layer_decay: float | None = Field(default=None, ge=1)
    """Each of the LM's blocks, with the new weights in it, learns this many times slower than what is above it."""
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
    """Stop after this many validations without a new best."""
    summary_rows: int = Field(default=100, ge=0)
    """Examples that are scored when training ends; 0 skips that."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward pass, by default as suits the device. A larger batch is accumulated, to the same update."""
    gradient_checkpointing: bool = False
    """Recompute the LM's activations, to save memory."""
    shard: bool = False
    """With several processes, divide a fully tuned LM's gradients and optimiser state among them (FSDP2)."""
    lm_bits: Literal[4] | None = None
    """Keep the LM's matrices in 4 bits, under LoRA or frozen."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Updates between checkpoints. By default five minutes."""
    log_with: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Where losses are logged."""
    log_dir: str = "runs"
    """The folder of TensorBoard's logs."""
    precision: Dtype = "auto"
    """The type of matrix products in training."""
    dtype: Dtype = "auto"
    """The type that the LM's weights are kept in. Weights are float32 while they train."""
    lora_rank: int = Field(default=16, ge=1)
    """Rank of the LoRA matrices."""
    self_contained: bool = False
    """Copy frozen pretrained weights into the model folder, instead of naming them."""
    columns: dict[str, dict[str, Any]] = {}
    """Encoder options by column."""
    kinds: dict[str, dict[str, Any]] = {}
    """Encoder options by kind."""
    decoding: dict[str, Any] = {}
    """Decoding defaults to store, over those chosen from the data."""

    @field_validator("log_with", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _bits_stay_fixed(self) -> Self:
        if self.lm_bits and self.tune == "full":
            raise ValueError("Weights in 4 bits cannot be tuned. Drop lm_bits, or use tune lora.")
        return self
