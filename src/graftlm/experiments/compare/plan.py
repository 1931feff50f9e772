"""The runs of a comparison, all checked before the first starts."""

import itertools
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftlm.config.base import merge, read_assignments
from graftlm.config.decoding import Decoding
from graftlm.config.training import TrainSettings
from graftlm.core.cells import fingerprint
from graftlm.core.console import warn
from graftlm.core.errors import GraftError
from graftlm.data.examples import Example, merge_equal, overlap
from graftlm.data.table import Table, match_column
from graftlm.inference.rows import check_columns
from graftlm.methods.base import methods
from graftlm.model.columns import Columns
from graftlm.model.parsing import open_table, parse_examples
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import make_plan
from graftlm.training.schedule import choose_schedule
from graftlm.training.settings import parse_settings, with_config

NO_INPUT, NEAREST = "no input", "nearest row"
FLOOR = {"method": "prefix", "null_share": 1, "rename_share": 0, "decoding": {"check": False}}
OF_THE_SPLIT = ("target", "input", "kind", "ignore", "group", "valid_share", "seed", "lm", "method", "from", "from_")


@dataclass(frozen=True)
class Run:
    method: str  # as the user spelled it, or a floor
    lm: str | None
    rows: int
    seed: int
    settings: dict[str, Any]
    train: Table
    examples: list[Example]  # of those rows

    @property
    def name(self) -> str:
        """The start of its folder's."""
        short = f"{self.method[:40]} {Path(self.lm or '').name[:30]} {self.rows} {self.seed}"
        return re.sub(r"[^A-Za-z0-9]+", "-", short)


@dataclass(frozen=True)
class Comparison:
    dataset: Dataset
    settings: TrainSettings
    valid: Table | None
    test: list[Example]
    test_cells: list[dict[str, Any]]
    runs: list[Run]
    digest: str  # of the training and validation rows


def variant(spelled: str) -> dict[str, Any]:
    """The settings of NAME or NAME:KEY=VALUE,KEY=VALUE."""
    name, _, rest = spelled.partition(":")
    own = read_assignments(re.split(r",(?=[\w.-]+=)", rest) if rest else [])
    if shared := next((key for key in OF_THE_SPLIT if key in own), None):
        raise GraftError(f"--method {spelled}: {shared} cannot differ between methods. Give it as a flag.")
    return own | {"method": name}


def _subset(table: Table, examples: Sequence[Example]) -> Table:
    places = {example.place for example in examples}
    return table.part([index for index in range(len(table.rows)) if table.where(index) in places])


def _search(dataset: Dataset, settings: TrainSettings, lm: str) -> Decoding:
    """The decoding that all the rows would choose, so that a curve over fewer shows the rows and not the search."""
    plain = settings.replace(lm=lm, method="prefix", decoding={})
    return make_plan(dataset, plain, methods["prefix"].Options()).spec.decoding


def _shown(table: Table, columns: Columns, examples: Sequence[Example]) -> list[dict[str, Any]]:
    """Each example's inputs as cells that mean the same in another folder."""
    rows, shown = {table.where(index): row for index, row in enumerate(table.rows)}, []
    for example in examples:
        cells = {name: rows[example.place].get(match_column(name, table.columns) or "") for name in example.inputs}
        files = {name: table.folder.absolute() / cell for name, cell in cells.items() if isinstance(cell, str)}
        paths = {name: str(path) for name, path in files.items() if os.path.isfile(path)}  # noqa: PTH113
        shown.append(paths | columns.all_to_text(example.inputs))
    return shown


def plan_comparison(
    data: Any, valid: Any, test: Any, given: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]
) -> Comparison:
    """`axes` has the `method`, `lm`, `rows` and `seeds` to try. A method's own setting holds only where it applies."""
    variants = {spelled: variant(spelled) for spelled in axes["method"]}
    if "from_" in (given := with_config(given)):
        raise GraftError("compare trains each method from the LM, so it takes no from. Drop it.")
    options = {key for own in variants.values() for key in methods[own["method"]].Options.model_fields}
    shared = {key: value for key, value in given.items() if key not in options}
    settings = parse_settings(shared)[0]
    dataset = read_dataset(data, valid, settings, whole=True)
    target = dataset.schema.target
    dataset.labelled.report(dataset.table, target, settings.skip_broken)
    tested, scored = _read_test(test, dataset, settings)
    held = open_table(valid, settings, [target]) if valid is not None else _subset(dataset.table, dataset.valid)
    variants = {name: _own(own, given, options) for name, own in (variants | {NO_INPUT: FLOOR}).items()}
    runs = _runs(dataset, settings, shared, variants, axes)
    examples = [*dataset.train, *dataset.valid]
    digest = fingerprint([len(dataset.train), len(dataset.valid), [(own.key, own.references) for own in examples]])
    cells = _shown(tested, dataset.columns, scored)
    return Comparison(dataset, settings, held if dataset.valid else None, scored, cells, runs, digest)


def _read_test(test: Any, dataset: Dataset, settings: TrainSettings) -> tuple[Table, list[Example]]:
    target = dataset.schema.target
    table = open_table(test, settings, [target])
    check_columns(table, dataset.columns, dataset.other_columns)
    labelled = parse_examples(table, dataset.columns, settings, target, settings.strip_html, dataset.schema.group)
    labelled.report(table, target, settings.skip_broken)
    if shared := overlap(dataset.train, labelled.examples, dataset.few_inputs):
        warn(
            f"{len(shared)} test rows overlap with the training rows; the first is {shared[0].place}. "
            "Scores will be too good."
        )
    return table, list(labelled.examples) if dataset.few_inputs else merge_equal(labelled.examples)


def _runs(
    dataset: Dataset,
    settings: TrainSettings,
    given: Mapping[str, Any],
    variants: Mapping[str, dict[str, Any]],
    axes: Mapping[str, Sequence[Any]],
) -> list[Run]:
    # Each smaller set of rows is part of the larger ones.
    shuffled = random.Random(settings.seed).sample(dataset.train, len(dataset.train))
    if (most := max(axes["rows"], default=0)) > len(shuffled):
        raise GraftError(f"--rows {most} is more than the {len(shuffled)} training rows. Lower it.")
    inputs = [f"{own.name}:{own.kind}" for own in dataset.schema.inputs]
    pinned: dict[str, Any] = {"input": inputs, "kind": [], "ignore": [], "target": dataset.schema.target, "group": None}
    pinned |= {"valid_share": 0, "summary_rows": 0}
    lms, runs = axes["lm"] or [settings.lm], []
    searches = {lm: _search(dataset, settings, str(lm)) for lm in lms if axes["rows"]}
    for rows in sorted(set(axes["rows"])) or [len(shuffled)]:
        table, pairs = _subset(dataset.table, shuffled[:rows]), sum(len(own.references) for own in shuffled[:rows])
        usual = choose_schedule(settings, pairs, "full", 768, copies=True, from_scratch=False)
        budget = {"steps": usual.steps} if settings.steps else {"epochs": round(usual.epochs)}
        for lm, (method, own), seed in itertools.product(lms, variants.items(), axes["seeds"] or [settings.seed]):
            common = {**given, **pinned, **budget, "batch_size": usual.batch_size, "lm": str(lm), "seed": seed}
            runs.append(
                Run(method, str(lm), rows, seed, _settings(common, own, searches.get(lm)), table, shuffled[:rows])
            )
        runs.append(Run(NEAREST, None, rows, settings.seed, {}, table, shuffled[:rows]))
    return runs


def _own(variant: dict[str, Any], given: Mapping[str, Any], options: set[str]) -> dict[str, Any]:
    """A variant's settings, over those of the given `options` that its method has."""
    fields = methods[variant["method"]].Options.model_fields
    return merge({key: value for key, value in given.items() if key in options and key in fields}, variant)


def _settings(common: dict[str, Any], own: Mapping[str, Any], search: Decoding | None) -> dict[str, Any]:
    whole = merge(common | ({"epochs": None, "steps": None} if own.keys() & {"epochs", "steps"} else {}), own)
    checked, chosen = parse_settings({key: value for key, value in whole.items() if key != "unpaired"})
    if search and not methods[checked.method].method_spec(chosen).decoding:
        whole["decoding"] = search.overridden(checked.decoding).model_dump(exclude={"seed"})
        whole["decoding"].pop("beams" if whole["decoding"]["temperature"] else "temperature")
    return whole
