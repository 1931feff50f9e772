"""The arguments that the commands share. Most flags are made from the settings classes, with their help."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cyclopts import Group, Parameter

from graftlm.config.base import Settings, merge, read_assignments
from graftlm.config.exporting import Exporting
from graftlm.config.judging import JudgeChoice, Judging
from graftlm.config.rules import with_schemas_read
from graftlm.config.serving import Serving
from graftlm.config.settings import Decoding, Reading, Running, TrainFlags
from graftlm.core.errors import GraftError
from graftlm.core.paths import user_path

# The values of these flags may start with a hyphen.
FREE_TEXT = ("prompt", "stop", "separator", "where", "api_key", "require", "ban", "pattern")


def flags_of(settings: type[Settings], title: str, without: Collection[str] = (), defaults: bool = True) -> Any:
    """Returns an annotation that gives a command one flag for each setting. A flag that is left out is None."""
    group, fields = Group.create_ordered(title), []
    for name, field in settings.model_fields.items():
        if name in without:
            continue
        shown = defaults and field.default not in (None, []) and field.annotation is not bool
        parameter = Parameter(
            name=["-n", "--n"] if name == "n" else f"--{name.rstrip('_').replace('_', '-')}",
            help=f"{field.description} Default: {field.default}." if shown else field.description,
            # A model may store these as on.
            negative=f"--no-{name}" if settings is Decoding and field.annotation is bool else (),
            allow_leading_hyphen=name in FREE_TEXT,
            group=group,
        )
        fields.append((name, Annotated[_plain(field.annotation) | None, parameter], None))
    flags = dataclasses.make_dataclass(f"{settings.__name__}Flags", fields, kw_only=True)
    flags.__module__ = __name__  # Python 3.11 would put it in `types`, and cyclopts skips built-in classes.
    return Annotated[flags | None, Parameter(name="*")]


def _plain(annotation: Any) -> Any:
    """Returns a setting's type without its constraints, which the settings classes check with better messages."""
    if any(get_origin(each) is list for each in (annotation, *get_args(annotation))):
        return list[str]
    if get_origin(annotation) in (Literal, Union):
        return str
    kind = next((kind for kind in get_args(annotation) if kind is not type(None)), annotation)
    return str if kind is int else kind  # As an int, cyclopts would round 2.5 instead of refusing it.


TrainingFlags: Any = flags_of(TrainFlags, "Training", without=Reading.model_fields)
CompareFlags: Any = flags_of(TrainFlags, "Training", without=[*Reading.model_fields, "method", "lm", "from_"])
DecodingFlags: Any = flags_of(Decoding, "Decoding (the model stores the defaults)", defaults=False)
ReadingFlags: Any = flags_of(Reading, "Reading the table")
SheetFlags: Any = flags_of(Reading, "Reading the sheet", without=["split", "where", "as_is", "download", "skip_broken"])
JudgingFlags: Any = flags_of(Judging, "Judging the texts")
JudgeFlags: Any = flags_of(JudgeChoice, "Judging the texts")
RunningFlags: Any = flags_of(Running, "Running the model, and judging its texts")
ExportFlags: Any = flags_of(Exporting, "The format")
ServingFlags: Any = flags_of(Serving, "The server and its limits")

Data = Annotated[
    str,
    Parameter(
        help="A table (CSV, JSON, Parquet, Arrow or xlsx), a folder, a pattern, an address or a name on the Hub."
    ),
]
MoreData = Annotated[str, Parameter(help="More files of the same table.")]
Folder = Annotated[str, Parameter(name="DIR", help="A model folder, or its name on the Hugging Face Hub.")]
Valid = Annotated[str | None, Parameter(help="A table of validation rows. By default some of DATA are held out.")]
Config = Annotated[str | None, Parameter(help="A TOML file of settings. Flags override it.")]
Assignments = Annotated[list[str] | None, Parameter(name="--set", help="Any setting, as KEY=VALUE. Repeatable.")]
Metrics = Annotated[
    list[str] | None,
    Parameter(
        help="bleu, chrf, rouge, cider, distinct, repetition, accuracy, faithfulness or passed; with a model also "
        "perplexity, word_perplexity, ranking or input_use. Repeatable. The default follows the columns."
    ),
]
Classifier = Annotated[str | None, Parameter(help="For accuracy: a table of real labelled texts, or a model's name.")]
Overwrite = Annotated[
    bool, Parameter(help="Let --out replace a file that is neither the table nor an unchanged output of graftlm.")
]
Lm = Annotated[str | None, Parameter(help="The folder that the model's base LM has moved to.")]
Json = Annotated[bool, Parameter(help="Print JSON.")]
Quiet = Annotated[bool, Parameter(help="Hide progress and notes. Warnings still show.")]
Public = Annotated[bool, Parameter(help="Let anyone get the model from the Hub. By default it is private.")]
Workers = Annotated[
    int | None, Parameter(help="Run on Ray with this many workers, from Parquet shards to the folder --out.")
]
Explain = Annotated[bool, Parameter(help="Say which path decodes, and why it is not a faster one.")]


def flag_values(*groups: Any) -> dict[str, Any]:
    """Returns the settings that the user set in these groups of flags."""
    return with_schemas_read(
        {key: value for group in groups if group for key, value in vars(group).items() if value is not None}
    )


def train_settings(assignments: list[str] | None, config: str | None, *groups: Any) -> dict[str, Any]:
    """Joins the flags, `--set` and `--config` into keyword arguments for `graftlm.train`."""
    assigned = read_assignments(assignments or [])
    arguments = ("data", "out", "valid", "unpaired", "overwrite", "resume", "push", "public", "quiet", "config")
    if flag := next((key for key in arguments if key in assigned), None):
        raise GraftError(f"{flag!r} is no setting, but an argument of the command. See `graftlm train --help`.")
    return merge(flag_values(*groups), assigned) | {"config": config}


def all_files(data: str, more: Sequence[str]) -> str | list[str]:
    """A shell turns a pattern into several words."""
    if stray := next((word for word in more if not (re.search(r"[./\\]", word) or Path(word).exists())), None):
        raise GraftError(f"Unexpected word {stray!r}. Quote a value that has spaces, and repeat a flag for each value.")
    return [data, *more] if more else data


def check_files(data: Any, out: str | Path | None = None) -> None:
    """Refuses a missing table or an output that cannot be written, before the slow import of torch."""
    from graftlm.tables.io.sources.find import check_exists
    from graftlm.tables.io.writers import check_writable

    if data:
        check_exists(data)
    if out:
        check_writable(user_path(out))
