"""Rows that a trained model is given: checking their cells and encoding them."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter

from graftlm.config.settings import Decoding, Reading
from graftlm.core.cells import Inputs, Origin, fingerprint
from graftlm.core.errors import Remark
from graftlm.core.messages import warn
from graftlm.core.records import Row
from graftlm.core.views import mapped
from graftlm.engine.backend import Runtime
from graftlm.engine.budget import require_room_for
from graftlm.model.columns import column_values
from graftlm.model.graft import Graft
from graftlm.model.parsing import Broken, collect, field_texts, parse_rows, report_broken, with_quoted
from graftlm.search.constraints.clashes import phrase_clash
from graftlm.tables.table import Table


def prepare(runtime: Runtime, table: Table, rows: Sequence[Inputs], settings: Decoding | None = None) -> None:
    for message in runtime.model.spec.warnings_for(settings):
        warn(message)
    for spec, encoder in runtime.model.columns:
        if warning := encoder.warning_for_new_values(column_values(spec.name, rows)):
            warn(f"{table.name}, column {spec.name!r}: {warning}")
    if runtime.distributed.world_size > 1:
        runtime.distributed.require_equal(
            fingerprint(rows), "The processes were given different rows. Give each of them the whole table."
        )
    runtime.model.prepare(rows, runtime.distributed)


def under_rules(
    model: Graft, table: Table, rows: Mapping[int, Inputs], settings: Decoding, keep_filled: bool
) -> tuple[dict[int, Inputs], list[Broken]]:
    """Gives rows the cells that rules name, and with `keep_filled` their targets. A row that cannot obey is broken."""
    names, broken = model.quoted(settings), dict[int, Broken]()
    ruled = with_quoted(table, model.columns, rows, names)
    if keep_filled and not model.spec.codec.is_bare:  # A bare text has no other field to agree with it.
        values, faults = field_texts(table, model.spec.fields, model.spec.strip_html)
        broken |= {index: fault for index, fault in faults.items() if index in ruled}
        for index, inputs in ruled.items():
            ruled[index] = row = Row(inputs).like(inputs)
            row.given = {name: texts[0] for name, texts in values[index].items() if texts}
    for index, inputs in ruled.items() if names else ():
        cells = model.columns.named_cells(inputs, names)
        for part in model.part_maker.for_row(settings, cells, getattr(inputs, "given", {})):
            if clash := phrase_clash(part.rules):
                fault = f"{table.where(index)}: the rules for {part.field.name!r} cannot all be met here: {clash}."
                message = Remark(fault, "Change the cell or a rule.")
                broken.setdefault(index, Broken(table.number(index), names[0], message))
    return {index: row for index, row in ruled.items() if index not in broken}, list(broken.values())


def read_rows(
    runtime: Runtime,
    table: Table,
    reading: Reading,
    select: Callable[[Table], Sequence[int]] | None = None,
    settings: Decoding | None = None,
    keep_filled: bool = False,
) -> tuple[Sequence[int], Sequence[Inputs]]:
    """Checks the rows that `select` picks in each chunk. Returns the usable ones' indices in the table, and inputs."""
    model, indices, broken = runtime.model, array("q"), list[Broken]()

    def parse(chunk: Table) -> Iterator[tuple[str, Inputs]]:
        selected = select(chunk) if select else range(len(chunk.rows))
        inputs, faults = parse_rows(chunk, model.columns, Origin(chunk.folder, reading.download), selected)
        inputs, clashes = under_rules(model, chunk, inputs, settings, keep_filled) if settings else (inputs, [])
        broken.extend(faults + clashes)
        indices.extend(chunk.number(index) - 1 for index in inputs)
        return ((chunk.where(index), row) for index, row in inputs.items())

    placed = collect(table, parse)
    report_broken(broken, reading.skip_broken, table.length > 1)
    rows = mapped(placed, itemgetter(1))
    prepare(runtime, table, rows, settings)
    prompt = settings.prompt if settings else ""
    tokenized = mapped(rows, partial(model.preprocessor.tokenize_row, prompt=prompt))
    cut = array("q")
    for position, row in enumerate(tokenized):
        require_room_for(runtime, row, placed[position][0], settings)
        cut.extend([position] if row.cut else [])
    if cut:
        model.preprocessor.report_cut_sources(len(cut), placed[cut[0]][0], prompt)
    if empty := array("q", (position for position, row in enumerate(rows) if not row)):
        warn(f"{len(empty)} row(s) have no inputs, so nothing guides their text; the first is {placed[empty[0]][0]}.")
    return indices, tokenized
