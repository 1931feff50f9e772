"""A training table, checked and split. No LM is needed for this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Digest
from graftlm.core.errors import GraftError, choices
from graftlm.core.messages import warn
from graftlm.core.records import Codec
from graftlm.core.views import picked, rare_collections
from graftlm.encoders.base import encoders
from graftlm.engine.rows import check_columns
from graftlm.model.columns import Columns
from graftlm.model.parsing import ParsedExamples, parse_examples
from graftlm.model.spec import ColumnSpec
from graftlm.search.constraints.scopes import rules_by_target
from graftlm.storage.folder import find_model
from graftlm.storage.models import SavedModel
from graftlm.tables.duplicates import Marks
from graftlm.tables.examples import Example, has_few_inputs, inputs_of, rows_digest
from graftlm.tables.layouts.ratings import not_inputs
from graftlm.tables.layouts.recipe import Recipe
from graftlm.tables.schema.field_kinds import learn_fields
from graftlm.tables.schema.fields import Field
from graftlm.tables.schema.inputs import Schema, choose_schema, find_targets, named_columns, wanted_columns
from graftlm.tables.shaping import open_table
from graftlm.tables.split import Split, overlap, split
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.numbers import decimal_mark
from graftlm.tables.values.texts import has_html
from graftlm.training.rule_breaks import stored_rules


@dataclass
class Dataset:
    table: Table  # If the table is large, this is a sample of it.
    schema: Schema
    columns: Columns  # They are fitted to the rows, and have no weights yet.
    parsed: ParsedExamples
    few_inputs: bool
    train: Sequence[Example]  # This is a list, unless the table is large.
    valid: list[Example]
    base: SavedModel | None  # The model that --from names.
    marks: Marks  # They are of every example, and so is the split.
    split: Split
    fields: list[Field]  # The targets.
    valid_table: Table | None = None  # It is None if the validation rows are held out of `table`.
    described: dict[str, str] = field(default_factory=dict)  # What was made of each field, for the user.
    quoted: list[str] = field(default_factory=list)  # The columns that the rules name.

    @property
    def codec(self) -> Codec:
        return Codec.of(self.fields)

    @property
    def recipe(self) -> Recipe:
        recipe = self.table.recipe or Recipe()
        found = {
            name: folder for name, folder in self.table.media.folders(self.table).items() if name in self.columns.names
        }
        return recipe.replace(media=recipe.media | found)

    @property
    def remarks(self) -> list[str]:
        """What the user should know of the split."""
        if self.split.too_alike:
            return ["So many rows share a text that some of those are on both sides of the split."]
        alike = (
            f"{self.split.alike} row(s) share a text with another or nearly repeat it, and stay on its side of the "
            "split. --as-is duplicates turns that off."
        )
        return [alike] * bool(self.split.alike)

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.table.columns if name not in self.columns.names]

    @property
    def has_html(self) -> bool:
        return any(has_html(example.references[0]) for example in self.train[:200])

    @cached_property
    def digest(self) -> Digest:
        """The hash of the training rows."""
        return Digest(rows_digest(self.train))


@rare_collections()
def read_dataset(
    data: Any,
    valid: Any,
    settings: TrainSettings,
    lenient: bool = False,
    overlap_known: bool = False,
    whole: bool = False,
    survey: Any = None,
) -> Dataset:
    """Blank and broken rows of `data` are left in `parsed`, for the caller to report.

    With `lenient`, broken rows of `valid` give a warning instead of an error. With `whole`, even a large table is
    held in memory. A `survey` is given every example, and only those that it keeps stay.
    """
    base = SavedModel.open(find_model(settings.from_), settings.lm) if settings.from_ else None
    how = base.spec.recipe if base else wanted_columns(settings)
    table = open_table(data, settings, named_columns(settings), how, whole)
    if not base and settings.target is not None:
        table.set_aside |= not_inputs(table, list(find_targets(table, settings)))
    schema = _inherit_schema(base, table, settings) if base else choose_schema(table, settings)
    columns, marks = base.columns() if base else Columns(column_specs(table, schema, settings)), Marks()

    learned, targets = _learn_fields(table, schema, settings, base), list(schema.targets)
    fields = [each for each, _ in learned.values()]
    rules = rules_by_target(stored_rules(settings, base.spec if base else None), fields, {})
    quoted = [name for each in rules.values() for name in each.cells]

    def parse(source: Table, take: Any = iter) -> ParsedExamples:
        return parse_examples(
            source, columns, settings, targets, settings.strip_html, schema.group, take, fields, quoted
        )

    def take(examples: list[Example]) -> list[Example]:
        marks.add(examples)
        return survey.add(examples) or [] if survey else examples

    if not base and any(encoder.checks_after_fit for _, encoder in columns):
        columns.fit(inputs_of(parse(table.sample()).examples))
    parsed = parse(table, take)
    indices: Any = np.arange(marks.count)
    if survey:
        indices, parsed.examples = np.array(list(kept := survey.kept()), int), list(kept.values())
    reading = settings.for_other_tables()
    if valid is None and "validation" in table.splits and settings.valid_share and not settings.split:
        valid, reading = data, settings
    few_inputs, share = has_few_inputs(marks.count, marks.distinct_inputs), settings.valid_share * (valid is None)
    parts = split(marks, share, few_inputs, settings.seed, by_text=table.recognises("duplicates"))
    held = parts.held[indices]
    train = picked(parsed.examples, np.flatnonzero(~held)) if held.any() else parsed.examples
    columns.fit(inputs_of(train), further=bool(base))
    own = list(picked(parsed.examples, np.flatnonzero(held)))
    dataset = Dataset(table, schema, columns, parsed, few_inputs, train, own, base, marks, parts, fields)
    dataset.described, dataset.quoted = {name: text for name, (_, text) in learned.items()}, quoted
    if valid is not None:
        other = dataset.valid_table = open_table(valid, reading, targets, dataset.recipe, split="validation")
        check_columns(other, columns, dataset.other_columns)
        given = parse(other)
        given.report(other, schema.target, settings.skip_broken or lenient)
        dataset.valid = list(given.examples)
        if not overlap_known and (shared := overlap(train, given.examples, few_inputs)):
            warn(
                f"{len(shared)} of {len(given.examples)} validation rows overlap with the training rows, in their "
                f"inputs, text or group; the first is {shared[0].place}. Validation scores will be too good."
            )
    return dataset


def _learn_fields(
    table: Table, schema: Schema, settings: TrainSettings, base: SavedModel | None
) -> dict[str, tuple[Field, str]]:
    if not schema.has_fields:
        if settings.blank:
            raise GraftError("--blank is for several targets. With one text, a row whose cell is blank is skipped.")
        return {schema.target: (Field(name=schema.target), "text")}
    inputs = {name: kind for name, (kind, _) in schema.inputs.items()}
    known = base.spec.fields if base else []
    return learn_fields(table, schema.targets, inputs, settings.blank, settings.strip_html, known)


def _inherit_schema(base: SavedModel, table: Table, settings: TrainSettings) -> Schema:
    """A model that is trained further keeps its input columns."""
    targets, group = find_targets(table, settings), settings.group and table.find(settings.group)
    own = {each.name: each.kind for each in base.spec.fields if not base.spec.codec.is_bare}
    is_alike = list(targets) == list(own) if own else len(targets) == 1
    if not is_alike or any(kind not in (None, own.get(name, "text")) for name, kind in targets.items()):
        names = ", ".join(each.name for each in base.spec.fields)
        raise GraftError(
            f"The model in --from writes {names}, and cannot learn other targets. Drop --target or --from."
        )
    ignored = [table.find(name) for name in settings.ignore]
    if taken := next((spec.name for spec in base.spec.columns if match_column(spec.name, [*targets, *ignored])), None):
        raise GraftError(f"{taken!r} is an input of the model in --from, so it cannot be the target or ignored.")
    check_columns(table, base.columns(), [*base.spec.other_columns, *ignored, *targets, *filter(None, [group])])
    inputs = {spec.name: (spec.kind, "as in the model") for spec in base.spec.columns}
    return Schema({**targets, **own}, group or None, inputs, {}, constants=base.spec.constants)


def column_specs(table: Table, schema: Schema, settings: TrainSettings) -> list[ColumnSpec]:
    by_column = {}
    for name, options in settings.columns.items():
        if (found := match_column(name, list(schema.inputs))) is None:
            raise GraftError(f"The setting columns.{name} names no input column. {choices(name, schema.inputs)}")
        by_column[found] = options
    for kind, options in settings.kinds.items():
        if unknown := sorted(options.keys() - encoders[kind].Options.model_fields.keys()):
            encoders[kind].Options.parse({unknown[0]: options[unknown[0]]}, f"kinds.{kind}.")
    specs = []
    for name, (kind, _) in schema.inputs.items():
        options = settings.kinds.get(kind, {}) | by_column.get(name, {})
        options |= as_text_options(name, kind) if settings.as_text else {}
        if kind == "image" and table.recipe and "shop" in table.recipe.layouts:  # A product may have many pictures.
            most = max((len(cell) for cell in table.cells(name) if isinstance(cell, list)), default=0)
            options = ({"max_images": 2 * most} if most > encoders[kind].Options().max_images else {}) | options  # type: ignore[attr-defined]
        mark = decimal_mark(table.cells(name)) if encoders[kind].values_are == "number" else None
        specs.append(ColumnSpec(name=name, kind=kind, options=options, decimal_mark=mark))
    return specs


def as_text_options(column: str, kind: str) -> dict[str, Any]:
    """Returns the options that turn a column's vectors off."""
    if not encoders[kind].has_text_form:
        raise GraftError(f"--as-text cannot spell the {kind} column {column!r}. Drop the flag or the column.")
    wanted = {"read": True, "project": False, "model": None}
    return {key: value for key, value in wanted.items() if key in encoders[kind].Options.model_fields}
