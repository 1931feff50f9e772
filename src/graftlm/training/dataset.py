"""A training table, checked and split. No LM is needed for this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from graftlm.config.settings import Decoding, TrainSettings
from graftlm.core.cells import Digest, fingerprint
from graftlm.core.errors import DataError, SettingError
from graftlm.core.messages import warn
from graftlm.core.records import Codec
from graftlm.core.views import chained, chunks, picked, rare_collections
from graftlm.model.column_specs import column_specs
from graftlm.model.columns import Columns
from graftlm.model.new_rows import check_columns
from graftlm.model.parsing import ParsedExamples, parse_examples, report_broken
from graftlm.search.constraints.scopes import rules_by_target
from graftlm.tables.examples import FEW_TEXTS, Example, has_few_inputs, inputs_of, keys_of, rows_digest
from graftlm.tables.holdout.duplicates import Sketches, count_distinct
from graftlm.tables.holdout.split import Split, overlap, split
from graftlm.tables.layouts.ratings import not_inputs
from graftlm.tables.recipe import Recipe
from graftlm.tables.schema.field_kinds import learn_fields
from graftlm.tables.schema.fields import Field
from graftlm.tables.schema.inputs import Schema, choose_schema, find_targets
from graftlm.tables.shaping import open_table
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.texts import has_html
from graftlm.training.opening import open_training_table

if TYPE_CHECKING:
    from graftlm.storage.models import SavedModel


@dataclass(frozen=True, kw_only=True)
class Dataset:
    table: Table  # If the table is large, this is a sample of it.
    schema: Schema
    fields: list[Field]  # The targets.
    described: dict[str, str]  # What was made of each field, for the user.
    columns: Columns  # They are fitted to the rows, and have no weights yet.
    parse: Callable[..., ParsedExamples]  # Reads another table as this one was read.
    parsed: ParsedExamples
    textless: Callable[[], Sequence[Example]]  # The table's rows that have inputs and no text. It reads them once.
    sketches: Sketches  # They are of every example, and so is the split.
    split: Split
    few_inputs: bool
    train: Sequence[Example]  # This is a list, unless the table is large. It is empty if there are no texts.
    valid: list[Example]
    valid_table: Table | None = None  # It is None if the validation rows are held out of `table`.
    base: "SavedModel | None"  # The model that --from names.

    @property
    def codec(self) -> Codec:
        return Codec.of(self.fields)

    @property
    def recipe(self) -> Recipe:
        recipe, folders = self.table.recipe or Recipe(), self.table.media.folders(self.table)
        found = {name: folder for name, folder in folders.items() if name in self.columns.names}
        return recipe.replace(media=recipe.media | found)

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.table.columns if name not in self.columns.names]

    @property
    def has_html(self) -> bool:
        return any(has_html(example.references[0]) for example in self.train[:200])

    @property
    def has_few_texts(self) -> bool:
        return self.sketches.count < FEW_TEXTS

    @cached_property
    def rows(self) -> Sequence[Example]:
        """The examples that show what the inputs are like. With few texts, the unwritten ones are among them."""
        return chained(self.unwritten, self.train) if self.has_few_texts else self.train

    @cached_property
    def digest(self) -> Digest:
        """The hash of the `rows`."""
        return Digest(rows_digest(self.rows))

    @cached_property
    def unwritten(self) -> Sequence[Example]:
        """The rows with inputs and no text, but for those that have a validation row's inputs or group."""
        rows, examples = self.textless(), self.parsed.examples
        written = {each.place for each in examples} if isinstance(examples, list) else set()  # See `with_texts`.
        keys = {each.key for each in self.valid if not self.few_inputs}
        groups = {each.group for each in self.valid if each.group}
        is_taken = (each.place in written or each.group in groups or (keys and each.key in keys) for each in rows)
        return picked(rows, [index for index, taken in enumerate(is_taken) if not taken])

    def with_texts(self, train: list[Example], valid: list[Example]) -> "Dataset":
        """Returns the dataset with these examples in place of its own. It shares the columns, as they were fitted.

        A row is no longer `unwritten` if one of the examples has its place.
        """
        examples, sketches = [*train, *valid], Sketches()
        for chunk in chunks(len(examples)):
            sketches.add(examples[chunk.start : chunk.stop])
        return replace(
            self,
            parsed=replace(self.parsed, examples=examples),
            sketches=sketches,
            split=Split(np.arange(len(examples)) >= len(train)),
            few_inputs=has_few_inputs(sketches.count, sketches.distinct_inputs) if examples else self.few_inputs,
            train=list(train),
            valid=list(valid),
        )

    def report(self, settings: TrainSettings) -> None:
        """Tells of blank and broken rows. A table with no texts is refused, unless there is a prompt or a teacher."""
        if self.parsed.examples or self.parsed.bad or not (settings.prompt or settings.teacher):
            other_fix = "Or say what to write with --prompt." if self.parsed.blank and not self.base else ""
            return self.parsed.report(self.table, self.schema.target, settings.skip_broken, other_fix)
        report_broken(self.parsed.broken, settings.skip_broken)
        if not self.rows:
            raise DataError(f"No row of {self.table.name} has inputs that can be read.", "Give some that do.")

    def run_digest(self, *others: Any, trains: bool = True) -> str:
        """Returns the hash of all the rows that a run learns from and validates on."""
        own = Digest(rows_digest(self.train)) if trains and self.has_few_texts else self.digest
        return fingerprint([[own, Digest(rows_digest(self.valid))], others])

    def read_other(self, data: Any, reading: TrainSettings, split: str) -> tuple[Table, list[Example]]:
        """Reads rows to validate or to test on."""
        table = open_table(data, reading, list(self.schema.targets), self.recipe, split=split)
        check_columns(table, self.columns.specs(), self.other_columns)
        parsed = self.parse(table)
        parsed.report(table, self.schema.target, reading.skip_broken)
        return table, list(parsed.examples)


@rare_collections()
def read_dataset(
    data: Any,
    valid: Any,
    settings: TrainSettings,
    table: Table | None = None,
    overlap_known: bool = False,
    whole: bool = False,
    survey: Any = None,
) -> Dataset:
    """Blank and broken rows of `data` are left in `parsed`, for the caller to report.

    `table` is `data`, if that is open already. With `whole`, even a large table is held in memory. A `survey` is given
    every example, and only those that it keeps stay. Broken rows of `valid` are then skipped, since nothing will train.
    """
    base = _open_base(settings)
    table = table or open_training_table(data, settings, base.spec.recipe if base else None, whole)
    if not base and settings.target is not None:
        table.set_aside |= not_inputs(table, list(find_targets(table, settings)))
    schema = _inherit_schema(base, table, settings) if base else choose_schema(table, settings)
    columns, sketches = base.columns() if base else Columns(column_specs(table, schema, settings)), Sketches()
    learned, targets = _learn_fields(table, schema, settings, base), list(schema.targets)
    fields = [each for each, _ in learned.values()]
    rules = Decoding().with_rules(base.spec.decoding.rules if base else {})
    rules = rules.with_rules(Decoding.parse(settings.decoding).rules).with_rules(settings.rules)
    quoted = [name for each in rules_by_target(rules, fields, {}).values() for name in each.cells]
    roles: dict[str, Any] = {"group": schema.group, "fields": fields, "quoted": quoted, "carried": settings.carried}

    def parse(source: Table, **how: Any) -> ParsedExamples:
        return parse_examples(source, columns, settings, targets, settings.strip_html, **roles, **how)

    def take(examples: list[Example]) -> list[Example]:
        sketches.add(examples)
        return survey.add(examples) or [] if survey else examples

    @cache
    def textless() -> Sequence[Example]:
        report_broken((found := parse(table, unwritten=True)).broken, skip=True)
        return picked(found.examples, [index for index, each in enumerate(found.examples) if each.inputs])

    if not base and any(encoder.checks_after_fit for _, encoder in columns):
        columns.fit(inputs_of(parse(table.sample()).examples or parse(table.sample(), unwritten=True).examples))
    parsed, reading = parse(table, take=take), settings.for_other_tables()
    if valid is None and "validation" in table.splits and settings.valid_share and not settings.split:
        valid, reading = data, settings
    counts = sketches.count, sketches.distinct_inputs
    few_inputs = has_few_inputs(*counts if sketches.count else (len(textless()), count_distinct(keys_of(textless()))))
    share = settings.valid_share if valid is None else 0
    parts = split(sketches, share, few_inputs, settings.seed, by_text=table.recognises("duplicates"))
    held = parts.held
    if survey:
        kept, reading = survey.kept(), reading.replace(skip_broken=True)
        held, parsed.examples = held[list(kept)], list(kept.values())
    train = picked(parsed.examples, np.flatnonzero(~held)) if held.any() else parsed.examples
    dataset = Dataset(
        table=table,
        schema=schema,
        fields=fields,
        described={name: text for name, (_, text) in learned.items()},
        columns=columns,
        parse=parse,
        parsed=parsed,
        textless=textless,
        sketches=sketches,
        split=parts,
        few_inputs=few_inputs,
        train=train,
        valid=list(picked(parsed.examples, np.flatnonzero(held))),
        base=base,
    )
    # A teacher gives the unwritten rows texts, so the columns must know their values too.
    columns.fit(inputs_of(chained(dataset.unwritten, train) if settings.teacher else dataset.rows), further=bool(base))
    if valid is None:
        return dataset
    valid_table, given = dataset.read_other(valid, reading, "validation")
    if not overlap_known and (shared := overlap(train, given, few_inputs)):
        warn(
            f"{len(shared)} of {len(given)} validation rows overlap with the training rows, in their "
            f"inputs, text or group; the first is {shared[0].place}. Validation scores will be too good."
        )
    return replace(dataset, valid=given, valid_table=valid_table)


def _open_base(settings: TrainSettings) -> "SavedModel | None":
    """Only --from needs storage, so reading a table does not import it otherwise."""
    if not settings.from_:
        return None
    from graftlm.storage.folder import find_model
    from graftlm.storage.models import SavedModel

    return SavedModel.open(find_model(settings.from_), settings.lm)


def _learn_fields(
    table: Table, schema: Schema, settings: TrainSettings, base: "SavedModel | None"
) -> dict[str, tuple[Field, str]]:
    if not schema.has_fields:
        if settings.blank:
            raise SettingError(
                "With one text, a row whose cell is blank is skipped.", "--blank is for several targets."
            )
        return {schema.target: (Field(name=schema.target), "text")}
    inputs = {name: kind for name, (kind, _) in schema.inputs.items()}
    known = base.spec.fields if base else []
    return learn_fields(table, schema.targets, inputs, settings.blank, settings.strip_html, known)


def _inherit_schema(base: "SavedModel", table: Table, settings: TrainSettings) -> Schema:
    """A model that is trained further keeps its input columns."""
    targets, group = find_targets(table, settings), settings.group and table.find(settings.group)
    own = {each.name: each.kind for each in base.spec.fields if not base.spec.codec.is_bare}
    is_alike = list(targets) == list(own) if own else len(targets) == 1
    if not is_alike or any(kind not in (None, own.get(name, "text")) for name, kind in targets.items()):
        names = ", ".join(each.name for each in base.spec.fields)
        raise SettingError(f"The model writes {names}, and cannot learn other targets.", "Drop --target or --from.")
    ignored = [table.find(name) for name in settings.ignore]
    if taken := next((spec.name for spec in base.spec.columns if match_column(spec.name, [*targets, *ignored])), None):
        fault = f"{taken!r} is an input of the model, so it cannot be the target or ignored."
        raise SettingError(fault, "Name another column, or drop --from.")
    check_columns(table, base.spec.columns, [*base.spec.other_columns, *ignored, *targets, *filter(None, [group])])
    inputs = {spec.name: (spec.kind, "as in the model") for spec in base.spec.columns}
    return Schema({**targets, **own}, group or None, inputs, {}, constants=base.spec.constants)
