"""The arguments that several commands have, and what is done with them."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import graftlm
from graftlm.cli.flags import flags_of, given
from graftlm.config.base import merge, read_assignments
from graftlm.config.decoding import Decoding
from graftlm.config.running import Running
from graftlm.config.serving import Serving
from graftlm.config.training import Reading, TrainFlags
from graftlm.core.errors import GraftError
from graftlm.core.paths import user_path

if TYPE_CHECKING:
    TrainingFlags = Any
    DecodingFlags = Any
    ReadingFlags = Any
    RunningFlags = Any
    CompareFlags = Any
    ServingFlags = Any
else:
    TrainingFlags = flags_of(TrainFlags, "Training", without=Reading.model_fields)
    CompareFlags = flags_of(TrainFlags, "Training", without=[*Reading.model_fields, "method", "lm", "from_"])
    DecodingFlags = flags_of(Decoding, "Decoding (the model stores the defaults)", defaults=False)
    ReadingFlags = flags_of(Reading, "Reading the table")
    RunningFlags = flags_of(Running, "Running the model")
    ServingFlags = flags_of(Serving, "The server and its limits")

Data = Annotated[str, Parameter(help="A table: CSV, TSV, JSON, JSON Lines, Parquet, xlsx, or a folder with metadata.")]
Folder = Annotated[str, Parameter(name="DIR", help="A model folder, or its name on the Hugging Face Hub.")]
Valid = Annotated[str | None, Parameter(help="A table of validation rows. By default some of DATA are held out.")]
Config = Annotated[str | None, Parameter(help="A TOML file of settings. Flags override it.")]
Assignments = Annotated[list[str] | None, Parameter(name="--set", help="Any setting, as KEY=VALUE. Repeatable.")]
Metrics = Annotated[
    list[str] | None,
    Parameter(
        help="bleu, chrf, rouge, cider, distinct, repetition, accuracy or faithfulness; with a model also perplexity, "
        "word_perplexity, ranking or input_use. Repeatable. The default follows the columns."
    ),
]
Classifier = Annotated[str | None, Parameter(help="For accuracy: a table of real labelled texts, or a model's name.")]
Json = Annotated[bool, Parameter(help="Print JSON.")]
Quiet = Annotated[bool, Parameter(help="Hide progress and notes. Warnings still show.")]
Explain = Annotated[bool, Parameter(help="Say which path decodes, and why it is not a faster one.")]


def load_model(folder: str, running: Any, decoding: Any, explain: bool) -> "graftlm.Generator":
    Running.parse(given(running))
    model = graftlm.load(folder, **given(running))
    if explain:
        print(f"Engine: {model.explain(**given(decoding))}", file=sys.stderr)
    return model


@contextmanager
def sharing(model: "graftlm.Generator", *job: Any) -> Iterator[bool]:
    """Whether a launcher gave its processes all the same job. Then they share it, and only the first one prints."""
    from graftlm.core.console import silent
    from graftlm.core.distributed import init_distributed

    distributed = init_distributed(model._model.device)
    together = distributed.world_size > 1 and len(set(distributed.all_gather(lambda: repr(job)))) == 1
    hidden = together and distributed.rank > 0
    with silent(hidden), redirect_stdout(io.StringIO()) if hidden else nullcontext():
        yield together


def check_files(data: str | None, out: Path | None) -> None:
    from graftlm.data.readers.files import find_table
    from graftlm.data.writers import check_writable

    if data:
        find_table(Path(data))
    if out:
        check_writable(user_path(out))


def settings_of(assignments: list[str] | None, config: str | None, *flags: Any) -> dict[str, Any]:
    assigned = read_assignments(assignments or [])
    arguments = ("data", "out", "valid", "unpaired", "overwrite", "resume", "quiet", "config")
    if flag := next((key for key in arguments if key in assigned), None):
        raise GraftError(f"{flag!r} is no setting, but an argument of the command. See `graftlm train --help`.")
    return merge(given(*flags), assigned) | {"config": config}
