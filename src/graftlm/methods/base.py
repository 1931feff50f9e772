"""What every method is, and what it is told of the table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from graftlm.config.base import Settings
from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.registry import Registry
from graftlm.decoding.beams import Beams
from graftlm.decoding.interface import Opening, Prediction, Source, Spelling, State, Targets
from graftlm.decoding.sampling import Sampling
from graftlm.decoding.search import Search
from graftlm.lm.causal import LanguageModel
from graftlm.lm.template import Template
from graftlm.methods.needs import Needs


@dataclass(frozen=True)
class Layout:
    """A model's inputs, as far as a method may know them."""

    template: Template
    max_source_tokens: int
    names: Sequence[str]
    labels: Mapping[str, Sequence[str]]  # each label column's values
    spell: Callable[[Inputs], dict[str, str]]  # a row's read cells
    has_text: bool  # whether anything is read
    has_vectors: bool


class Method(nn.Module):
    """A `Decoder` with its weights."""

    class Options(Settings):
        """The method's own settings."""

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return Needs()

    def __init__(self, lm: LanguageModel, options: Any, layout: Layout) -> None:
        super().__init__()
        self.lm, self.options, self.layout = lm, options, layout

    def predict(self, source: Source, targets: Targets) -> Prediction:
        raise NotImplementedError

    def start(self, source: Source, steps: int) -> State:
        raise NotImplementedError

    def opening(self, source: Source) -> Opening:
        """The twin of `start` for the fast engine, unless `Needs.beyond_lm`."""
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

    def search(self, state: State, source: Source, settings: Decoding, indices: Sequence[int]) -> Search:
        """`state` is the method's own, or wraps it. `indices` tell the examples' random streams apart."""
        return plain_search(state, settings, self.layout.template, indices)


methods: Registry[type[Method]] = Registry("method")


def plain_search(state: State, settings: Decoding, spelling: Spelling, indices: Sequence[int]) -> Search:
    if settings.has_beams:
        return Beams(state, settings, spelling)
    return Sampling(state, settings, spelling, indices)
