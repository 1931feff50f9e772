"""An example of a preparation: an outside model writes the texts that the table lacks."""

from dataclasses import replace

from pydantic import Field

from graftlm.config.settings import OwnSettings
from graftlm.training.prepare.base import Examples, preparation


class Teaching(OwnSettings):
    teacher: str | None = None
    teacher_url: str | None = Field(default=None, exclude=True)  # Nothing stores it, and it may change on resuming.


def ask(teaching, cells):
    return " ".join([teaching.teacher, *cells.values()])


def applies(examples, context):
    return bool(context.plan.settings.of(Teaching).teacher)


@preparation("teacher", order=10, applies=applies, unwritten=True, own_settings=Teaching)
def write_texts(examples, context):
    plan, rows = context.plan, examples.train

    def write(indices):
        return {at: [ask(plan.settings.of(Teaching), plan.dataset.columns.to_text(rows[at].inputs))] for at in indices}

    texts = plan.distributed.split_between_processes([at for at, row in enumerate(rows) if not row.references], write)
    return Examples([replace(row, references=texts.get(at, row.references)) for at, row in enumerate(rows)])
