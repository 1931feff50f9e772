"""The base class of all methods, and what a method declares as data so that no other layer asks which one it is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from graftlm.config.base import Settings
from graftlm.config.decoding import Decoding
from graftlm.config.training import Tune
from graftlm.core.cells import Inputs
from graftlm.core.registry import Registry
from graftlm.decoding.interface import DecoderState, Prediction, PrefillInputs, Source, Targets
from graftlm.decoding.search import SearchState, new_search
from graftlm.lm.causal import LanguageModel
from graftlm.lm.template import Template


@dataclass(frozen=True)
class Train:
    """A stage: lowers the loss of the module at the path `part` in the method. "" is the method itself."""

    part: str = ""
    only: str | None = None  # the module whose weights alone change; by default the part and the encoders

    def __str__(self) -> str:
        return f"train the {self.only or self.part or 'whole'} model"


@dataclass(frozen=True)
class Choose:
    """A stage: sets the method's buffer `name` to the value with the lowest validation loss.

    It is skipped when the user gave the option of the same name.
    """

    name: str
    values: tuple[float, ...]

    def __str__(self) -> str:
        return f"choose {self.name}"


@dataclass(frozen=True)
class TuneWeights:
    """A stage: draws values for a `Reranker`'s weights, and keeps the best if it clearly beats `neutral`.

    A weight whose option the user gave stays as it is.
    """

    part: str  # The path of the module that proposes the texts.
    names: tuple[str, ...]
    neutral: tuple[float, ...]  # the values that keep the order in which the texts were proposed
    metric: str
    rows: int
    draws: int = 1000
    highest: float = 3.0

    def __str__(self) -> str:
        return f"tune {', '.join(self.names)}"


@dataclass(frozen=True)
class SearchCue:
    """A stage: gives a `Cued` method the cue with the lowest validation loss."""

    rows: int
    swaps: int  # tokens that are tried at each place of the best listed cue

    def __str__(self) -> str:
        return "search for a cue"


Stage = Train | Choose | TuneWeights | SearchCue


@dataclass(frozen=True)
class MethodSpec:
    stages: tuple[Stage, ...] = (Train(),)
    seam: bool = False
    tunings: tuple[Tune, ...] = ()  # the only ways to tune the LM; () allows all
    alters_lm: bool = False  # whether even a frozen LM computes something else afterwards, and so cannot be shared
    standing: bool = False  # whether a frozen LM with only read inputs needs learned vectors, or nothing would train
    vectors_take_positions: bool = False
    spare_positions: int = 0  # of the LM's context, for tokens that the method adds
    scratch_width: int | None = None  # of a new model that must learn the language itself; 0 is the LM's width
    vector_width: int | None = None  # of the encoders' vectors, if not the LM's
    kinds: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # default encoder options, by kind
    decoding: Mapping[str, Any] = field(default_factory=dict)  # over the defaults chosen from the data
    with_few_inputs: Mapping[str, Any] = field(default_factory=dict)  # first values of options, for such a table
    named_columns: Mapping[str, str] = field(default_factory=dict)  # by the option that names each; they must be read
    beyond_lm: str | None = "the method is more than the LM after a source"  # if not, it has `Method.prefill_inputs`
    beyond_prompt: str | None = None  # why, even so, its trained LM on a prompt is not the whole of it
    all_read: str | None = None  # why every input must be read as text
    some_read: str | None = None  # why at least one must
    some_kind: tuple[str, str] | None = None  # a kind that some input must have, and the option that encodes it
    no_smoothing: str | None = None  # why label smoothing is refused

    @property
    def trains(self) -> bool:
        return any(isinstance(stage, Train) for stage in self.stages)


@dataclass(frozen=True)
class Layout:
    """A model's inputs, as far as a method may know them."""

    template: Template
    max_source_tokens: int
    names: Sequence[str]
    labels: Mapping[str, Sequence[str]]  # each label column's values
    to_text: Callable[[Inputs], dict[str, str]]  # a row's read cells
    has_text: bool  # whether anything is read
    has_vectors: bool


class Method(nn.Module):
    """A `Decoder` with its weights."""

    class Options(Settings):
        """The method's own settings."""

    @classmethod
    def method_spec(cls, options: Any) -> MethodSpec:
        return MethodSpec()

    def __init__(self, lm: LanguageModel, options: Any, layout: Layout) -> None:
        super().__init__()
        self.lm, self.options, self.layout = lm, options, layout

    def annotate(self, source: Source, targets: Targets | None) -> Source:
        """Adds what the method needs from the tokenizer. It runs when a batch is collated, so the step needs none."""
        return source

    def predict(self, source: Source, targets: Targets) -> Prediction:
        raise NotImplementedError

    def start(self, source: Source, steps: int) -> DecoderState:
        raise NotImplementedError

    def prefill_inputs(self, source: Source) -> PrefillInputs:
        """The twin of `start` for the fast engine, unless `MethodSpec.beyond_lm`."""
        raise NotImplementedError

    def attention(self, source: Source, targets: Targets) -> Tensor | None:
        """[M, S]: how much each target token attends to each source slot, if the method can tell.

        The slots start with the source's tokens, and end with its vectors.
        """
        return None

    def calibrate(self, sources: Iterable[Sequence[int]]) -> None:
        """Sets buffers from the training rows' lines, as token ids. Loading restores them with the weights."""

    def by_depth(self) -> list[tuple[nn.Module, int]]:
        """New modules that learn at the rate of one of the LM's blocks, from 0, when rates decay by layer."""
        return []

    def rows_per_example(self, settings: Decoding) -> int:
        return settings.width

    def search(self, source: Source, settings: Decoding, steps: int) -> SearchState:
        """Returns an empty search, to which the engine adds the examples of `source`."""
        return new_search(settings, self.layout.template, steps, self.lm.device)


methods: Registry[type[Method]] = Registry("method")
