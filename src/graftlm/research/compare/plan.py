"""Plans the runs of a comparison, and checks them all before the first one starts."""

import itertools
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from graftlm.config.base import merge, read_assignments
from graftlm.config.settings import Decoding, TrainSettings
from graftlm.core.cells import fingerprint
from graftlm.core.errors import SettingError
from graftlm.core.messages import warn
from graftlm.methods.base import methods
from graftlm.tables.examples import Example, merge_equal
from graftlm.tables.holdout.split import overlap
from graftlm.tables.io.media_finder import located_cells
from graftlm.tables.table import Table, match_column
from graftlm.training.dataset import Dataset, read_dataset
from graftlm.training.plan import make_plan
from graftlm.training.plan.schedule import choose_schedule
from graftlm.training.settings import parse_settings, with_config

NO_INPUT, NEAREST = "no input", "nearest row"  # The names of the two floors.
NO_INPUT_SETTINGS: Any = {"method": "prefix", "null_share": 1, "rename_share": 0, "decoding": {"check": False}}
OF_THE_TABLE = ("target", "blank", "input", "kind", "ignore", "group", "valid_share")
NOT_PER_METHOD = (*OF_THE_TABLE, "seed", "lm", "method", "from", "from_")


@dataclass(frozen=True)
class Axes:
    """The values to try. An empty list leaves that one as the settings and the table have it."""

    methods: list[str]
    lms: list[Any]
    seeds: list[int]
    rows: list[int]

    @classmethod
    def parse(cls, method: Any, lm: Any, seeds: Any, rows: Any) -> Self:
        if not method:
            raise SettingError("No method is named.", "Name those to compare, as in --method psa --method prefix.")
        return cls(_listed(method), _listed(lm), _integers("seeds", seeds, 0), _integers("rows", rows, 1))


def _listed(values: Any) -> list[Any]:
    one = isinstance(values, str | int | os.PathLike)
    return list(dict.fromkeys([values] if one else values or ()))


def _integers(name: str, values: Any, least: int) -> list[int]:
    words = [word.strip() for value in _listed(values) for word in str(value).split(",")]
    if not all(word.isdecimal() and int(word) >= least for word in words):
        fix = f"--{name} takes whole numbers from {least}, with commas between them."
        raise SettingError(f"{name} cannot be {values!r}.", fix)
    return list(dict.fromkeys(map(int, words)))


@dataclass(frozen=True)
class Run:
    method: str  # The value of --method as it was typed, or the name of a floor.
    lm: str | None
    rows: int
    seed: int
    settings: dict[str, Any]
    train: Table
    examples: list[Example]  # The rows of `train`, parsed.


@dataclass(frozen=True)
class Comparison:
    dataset: Dataset
    settings: TrainSettings
    valid: Table | None
    test: Sequence[Example]
    test_rows: list[dict[str, Any]]  # The same examples as cells, to write beside the runs' texts.
    runs: list[Run]
    digest: str  # The fingerprint of the training and validation rows.


def variant(method: str) -> dict[str, Any]:
    """Returns the settings of a value of --method, which is NAME or NAME:KEY=VALUE,KEY=VALUE."""
    name, _, rest = method.partition(":")
    settings = read_assignments(re.split(r",(?=[\w.-]+=)", rest) if rest else [])
    if shared := next((key for key in NOT_PER_METHOD if key in settings), None):
        raise SettingError(f"{method}: {shared} cannot differ between methods.", "Give it as a flag.")
    return settings | {"method": name}


def plan_comparison(data: Any, valid: Any, test: Any, args: Mapping[str, Any], axes: Axes) -> Comparison:
    """`args` are the settings for all runs. One that only some methods have, such as `wiring`, goes only to those."""
    variants = {method: variant(method) for method in axes.methods}
    if "from_" in (args := with_config(args)):
        raise SettingError("compare trains each method from the LM, so it takes no from.", "Drop it.")
    options = {key for changes in variants.values() for key in methods[changes["method"]].Options.model_fields}
    shared = {key: value for key, value in args.items() if key not in options}
    settings = parse_settings(shared)[0]
    dataset = read_dataset(data, valid, settings, whole=True)
    dataset.parsed.report(dataset.table, dataset.schema.target, settings.skip_broken)
    examples, rows = _read_test(test, dataset, settings)
    held = dataset.valid_table or _subset(dataset.table, dataset.valid)
    for method, changes in (variants | {NO_INPUT: NO_INPUT_SETTINGS}).items():
        applicable = options & methods[changes["method"]].Options.model_fields.keys()
        variants[method] = merge({key: value for key, value in args.items() if key in applicable}, changes)
    runs = _runs(dataset, settings, shared, variants, axes)
    contents = [(example.key, example.references) for example in (*dataset.train, *dataset.valid)]
    digest = fingerprint([len(dataset.train), len(dataset.valid), contents])
    return Comparison(dataset, settings, held if dataset.valid else None, examples, rows, runs, digest)


def _subset(table: Table, examples: Sequence[Example]) -> Table:
    places = {example.place for example in examples}
    return table.part([index for index in range(len(table.rows)) if table.where(index) in places])


def _read_test(test: Any, dataset: Dataset, settings: TrainSettings) -> tuple[Sequence[Example], list[dict[str, Any]]]:
    """Returns the test examples, and each as a row of cells whose paths also work from another folder."""
    table, examples = dataset.read_other(test, settings.for_other_tables(), "test")
    if shared := overlap(dataset.train, examples, dataset.few_inputs):
        first = f"the first is {shared[0].place}"
        warn(f"{len(shared)} test rows overlap with the training rows; {first}. Scores will be too good.")
    examples = examples if dataset.few_inputs else list(merge_equal(examples))
    target = ", ".join(dataset.schema.targets)
    index_of, rows = {place: index for index, place in enumerate(table.places())}, []
    for example in examples:
        found = {name: match_column(name, table.columns) or "" for name in dataset.columns.without_text(example.inputs)}
        cells = {name: located_cells(table, found[name], [index_of[example.place]])[0] for name in found}
        files = {name: table.folder.absolute() / cell for name, cell in cells.items() if isinstance(cell, str)}
        paths = {name: str(path) for name, path in files.items() if os.path.isfile(path)}  # noqa: PTH113
        rows.append(paths | dataset.columns.all_to_text(example.inputs) | {target: example.references})
    return examples, rows


def _runs(dataset: Dataset, settings: TrainSettings, shared: dict, variants: dict[str, dict], axes: Axes) -> list[Run]:
    shuffled = random.Random(settings.seed).sample(dataset.train, len(dataset.train))
    if (most := max(axes.rows, default=0)) > len(shuffled):
        raise SettingError(f"{most} is more than the {len(shuffled)} training rows.", "Lower --rows.")
    inputs = [f"{name}:{kind}" for name, (kind, _) in dataset.schema.inputs.items()]
    pinned: dict[str, Any] = {"input": inputs, "kind": [], "ignore": [], "target": dataset.schema.target, "group": None}
    if not dataset.codec.is_bare:
        pinned["target"] = [f"{each.name}:{each.kind}" for each in dataset.fields]
        pinned["blank"] = [f"{each.name}={each.blank}" for each in dataset.fields]
    pinned |= {"valid_share": 0, "summary_rows": 0}
    lms, seeds, runs = list(map(str, axes.lms or [settings.lm])), axes.seeds or [settings.seed], []
    decodings = {lm: _default_decoding(dataset, settings, lm) for lm in lms if axes.rows}
    for rows in sorted(set(axes.rows)) or [len(shuffled)]:
        examples = shuffled[:rows]  # Each smaller set of rows is part of the larger ones.
        table, pairs = _subset(dataset.table, examples), sum(len(example.references) for example in examples)
        usual = choose_schedule(settings, pairs)
        budget = {"steps": usual.steps} if settings.steps else {"epochs": round(usual.epochs)}
        for lm, (method, changes), seed in itertools.product(lms, variants.items(), seeds):
            common = {**shared, **pinned, **budget, "batch_size": usual.batch_size, "lm": lm, "seed": seed}
            runs.append(Run(method, lm, rows, seed, _run_settings(common, changes, decodings.get(lm)), table, examples))
        runs.append(Run(NEAREST, None, rows, settings.seed, {}, table, examples))
    return runs


def _default_decoding(dataset: Dataset, settings: TrainSettings, lm: str) -> Decoding:
    """Returns the decoding that training on all rows would choose. A low-data curve uses it at every point."""
    plain = settings.replace(lm=lm, method="prefix", decoding={}, for_facts=False).without_rules()
    return make_plan(dataset, plain, methods["prefix"].Options(), must_train=True).spec.decoding


def _run_settings(common: dict[str, Any], changes: Mapping[str, Any], decoding: Decoding | None) -> dict[str, Any]:
    """Returns the common settings with one method's on top, and refuses them if they are wrong."""
    merged = merge(common | ({"epochs": None, "steps": None} if changes.keys() & {"epochs", "steps"} else {}), changes)
    settings, options = parse_settings({key: value for key, value in merged.items() if key != "unpaired"})
    if decoding and not methods[settings.method].method_spec(options).decoding:
        merged["decoding"] = decoding.overridden(settings.decoding).model_dump(exclude={"seed"})
        merged["decoding"].pop("beams" if merged["decoding"]["temperature"] else "temperature")
    return merged
