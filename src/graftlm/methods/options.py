"""The options that add the papers' parts to a method. The parts themselves are in `research/methods`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from graftlm.methods.base import Method, MethodSpec, Train


class CopyOptions(Method.Options):
    copy_head: bool = False
    """Add a head that copies tokens from the inputs."""
    bottom_up: bool = False
    """Also train a tagger, and copy only the words that it selects. It implies copy_head."""
    selection_threshold: float = Field(default=0.15, ge=0, lt=1)
    """A word is selected if the tagger gives it more than this probability."""
    selection_boost: float = Field(default=2.0, gt=0)
    """Multiplies the probability of copying a selected word."""

    @property
    def copies(self) -> bool:
        return self.copy_head or self.bottom_up

    @model_validator(mode="after")
    def _head_for_selection(self) -> Self:
        return self.only_with(self.bottom_up, "bottom_up=true", "selection_threshold", "selection_boost")

    def method_spec(self, **members: Any) -> MethodSpec:
        if self.copies:
            members |= {"some_read": "the copy head copies tokens", "no_smoothing": "the copy head's loss has none"}
            members["why_no_fast_runner"] = "the copy head needs the LM's attention"
        return MethodSpec((Train(), Train("selector", only="selector")) if self.bottom_up else (Train(),), **members)


class EncoderOptions(CopyOptions):
    text_encoder: Literal["lm", "new"] = "lm"
    """What encodes the inputs that are read: the LM itself, or a new transformer."""
    encoder_layers: int = Field(default=4, ge=1)
    """The new transformer's layers."""
    encoder_heads: int | None = Field(default=None, ge=1)
    """Its attention heads. By default each is 64 wide."""
    encoder_dropout: float = Field(default=0.1, ge=0, lt=1)
    """Its dropout."""

    @model_validator(mode="after")
    def _for_a_new_encoder(self) -> Self:
        names = ("encoder_layers", "encoder_heads", "encoder_dropout")
        return self.only_with(self.text_encoder == "new", "text_encoder=new", *names)
