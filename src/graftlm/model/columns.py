"""A model's input columns, each with its encoder."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graftlm.core.cells import Inputs
from graftlm.core.console import progress
from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.core.encoded import Encoded
from graftlm.core.errors import GraftError, first_line
from graftlm.core.views import mapped, picked, to_fit
from graftlm.encoders.base import Encoder, encoders
from graftlm.model.batch import ColumnBatch
from graftlm.model.spec import ColumnSpec

NULL_VECTORS = 4
STANDING_VECTORS = 16
PREPARED_AT_ONCE = 512  # rows of a table on the disk, each of which may hold a picture


def filled(name: str, rows: Sequence[Inputs]) -> Sequence[Any]:
    """The column's values: a list, unless the rows are on the disk."""
    places = np.flatnonzero(np.fromiter((name in row for row in rows), bool, len(rows)))
    return mapped(picked(rows, places), lambda row: row[name])


def _as_stored(stats: Any, spec: ColumnSpec) -> dict[str, Any]:
    """`stats` as loading will give them back, so that a fault shows before training."""
    try:
        return dict(json.loads(json.dumps(stats or {}, default=lambda value: value.tolist())))
    except (TypeError, ValueError, AttributeError) as error:
        raise GraftError(
            f"The {spec.kind} encoder of column {spec.name!r} cannot be saved ({first_line(error)}). "
            "Its fit must return a dict of numbers, strings, lists and dicts."
        ) from error


class Columns(nn.Module):
    """It parses and spells before `build`, which is the first step to load or create weights."""

    def __init__(self, specs: Sequence[ColumnSpec]) -> None:
        super().__init__()
        self._specs = list(specs)
        self.names = [spec.name for spec in specs]
        self.encoders = nn.ModuleList()
        for spec in specs:
            kind = encoders[spec.kind]
            encoder = kind(kind.Options.parse(spec.options, f"columns.{spec.name}."), len(specs))
            encoder.stats = dict(spec.stats)
            self.encoders.append(encoder)
        self.null: nn.Parameter | None = None  # for a row with no inputs
        self.standing: nn.Parameter | None = None  # for every row, when nothing else would train

    def __iter__(self) -> Iterator[tuple[ColumnSpec, Encoder]]:
        return zip(self._specs, self.encoders, strict=True)  # type: ignore[arg-type]

    @property
    def projects(self) -> bool:
        return any(encoder.projects for _, encoder in self)

    @property
    def slow(self) -> list[tuple[ColumnSpec, Encoder]]:
        """Those with work to prepare, such as a pretrained encoder's."""
        return [(spec, own) for spec, own in self if own.projects and type(own).prepare is not Encoder.prepare]

    def specs(self) -> list[ColumnSpec]:
        """With all options and statistics as they are now, so that a later change of a default cannot alter them."""
        return [spec.replace(options=encoder.options.model_dump(), stats=encoder.stats) for spec, encoder in self]

    def fit(self, rows: Sequence[Inputs], further: bool = False) -> None:
        """With `further`, a trained model's statistics stay, and only grow where they can."""
        specs = []
        for spec, encoder in self:
            # The only cells of a sparse column may all be held out. It then keeps what an earlier fit found.
            if (values := filled(spec.name, rows)) or not encoder.stats:
                values = values if encoder.built_in() else list(values)
                encoder.stats = _as_stored((encoder.extend if further else encoder.fit)(values), spec)
            specs.append(spec.replace(optional=len(values) < len(rows) or (further and spec.optional)))
        self._specs = specs

    def build(self, width: int, standing: bool) -> None:
        self.width = width
        for _, encoder in self:
            if encoder.projects:
                encoder.build(width)
        if standing:
            self.standing = nn.Parameter(torch.randn(STANDING_VECTORS, width))
        if standing or self.projects:
            self.null = nn.Parameter(torch.randn(NULL_VECTORS, width))

    def prepare(self, rows: Sequence[Inputs], distributed: DistributedContext = ALONE) -> None:
        """Each process does its part, and finds the others' in the cache or else does them when needed."""
        for spec, encoder in self.slow:
            if not encoder.built_in():  # which may need them all at once
                encoder.prepare(list(filled(spec.name, rows)))
        cached = [(spec, encoder) for spec, encoder in self.slow if encoder.built_in()]
        size = len(rows) if isinstance(rows, list) else PREPARED_AT_ONCE
        with progress("Encoding rows", len(rows)) if size < len(rows) else nullcontext(lambda _: None) as advance:
            for start in range(0, len(rows), size) if cached and rows else ():
                part = list(rows[start + distributed.rank : start + size : distributed.world_size])
                for spec, encoder in cached:
                    distributed.all_gather(partial(encoder.prepare, filled(spec.name, part)))
                advance(min(size, len(rows) - start))

    def calibrate(self, rows: Sequence[Inputs]) -> None:
        some = to_fit(rows)
        for spec, encoder in self:
            if encoder.projects and (values := filled(spec.name, some)):
                encoder.calibrate(values)

    def disguise(self, row: Inputs, rng: random.Random) -> Inputs:
        """A row as one update of training sees it."""
        return {**row, **{spec.name: own.disguise(row[spec.name], rng) for spec, own in self if spec.name in row}}

    def to_text(self, row: Inputs) -> dict[str, str]:
        """The row's lines, by column."""
        return {
            spec.name: encoder.to_text(row[spec.name]) for spec, encoder in self if encoder.reads and spec.name in row
        }

    def all_to_text(self, row: Inputs) -> dict[str, str]:
        """The same with the cells that have a spelling, but reach the LM only as vectors."""
        return {s.name: encoder.to_text(row[s.name]) for s, encoder in self if encoder.has_text_form and s.name in row}

    @property
    def labels(self) -> dict[str, list[str]]:
        """Each label column's values."""
        return {spec.name: encoder.stats["values"] for spec, encoder in self if spec.kind == "label"}

    def collate(self, rows: Sequence[Inputs]) -> dict[str, ColumnBatch]:
        """Returns the encoders' inputs, for each column that gives vectors and has a cell in these rows."""
        batches = {}
        for spec, encoder in self:
            if encoder.projects and (indices := [index for index, row in enumerate(rows) if spec.name in row]):
                values = [rows[index][spec.name] for index in indices]
                batches[spec.name] = ColumnBatch(indices, values, encoder.collate_column(values))
        return batches

    def forward(self, rows: Sequence[Inputs], batches: Mapping[str, ColumnBatch]) -> Encoded | None:
        """Returns each row's vectors, column after column. An empty cell has none."""
        if self.null is None:
            return None
        parts: list[list[Tensor]] = [[self.null[:0] if row else self.null] for row in rows]
        for name, batch in batches.items():
            for index, vectors in zip(batch.rows, self._encode(name, batch), strict=True):
                parts[index].append(vectors.to(self.null.dtype))
        standing = [] if self.standing is None else [self.standing]
        return Encoded.pad([torch.cat(part + standing) for part in parts])

    def vectors(self, row: Inputs) -> dict[str, Tensor]:
        """Returns the vectors [S, D] of each column that has some, in the order in which `forward` joins them."""
        device = next(self.buffers()).device
        return {name: self._encode(name, batch.to(device))[0] for name, batch in self.collate([row]).items()}

    def _encode(self, name: str, batch: ColumnBatch) -> list[Tensor]:
        place, count = self.names.index(name), len(batch.rows)
        output = self.encoders[place](batch.values if batch.collated is None else batch.collated)
        states = output.states if isinstance(output, Encoded) else output
        shape = tuple(getattr(states, "shape", ()))
        if len(shape) not in (2, 3) or (shape[0], shape[-1]) != (count, self.width):
            raise GraftError(
                f"The {self._specs[place].kind} encoder of column {name!r} returned the shape {shape} for {count} "
                f"values. Its forward must return [{count}, {self.width}] or [{count}, S, {self.width}]."
            )
        return output.rows() if isinstance(output, Encoded) else list(states.reshape(count, -1, self.width))
