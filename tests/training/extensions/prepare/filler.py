"""An example of a preparation: a row that has no text gets one that lists its cells."""

from dataclasses import replace

from pydantic import Field

from graftlm.config.settings import OwnSettings
from graftlm.training.prepare.base import Examples, preparation


class Filling(OwnSettings):
    filler: str | None = None  # The first word of each such text.
    filler_key: str | None = Field(default=None, exclude=True)  # Nothing stores it, and it may change on resuming.


def ask(filling, cells):
    return " ".join([filling.filler, *cells.values()])


def applies(examples, context):
    return bool(context.plan.settings.of(Filling).filler)


@preparation("filler", order=10, applies=applies, unwritten=True, own_settings=Filling)
def write_texts(examples, context):
    plan, rows = context.plan, examples.train

    def write(indices):
        return {at: [ask(plan.settings.of(Filling), plan.dataset.columns.to_text(rows[at].inputs))] for at in indices}

    texts = plan.distributed.split_between_processes([at for at, row in enumerate(rows) if not row.references], write)
    return Examples([replace(row, references=texts.get(at, row.references)) for at, row in enumerate(rows)])
