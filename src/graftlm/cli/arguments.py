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
from graftlm.core.errors import SettingError
from graftlm.core.paths import user_path

Flags = dict[str, Any]  # Each flag's annotation, by the name of its keyword in Python.

# The values of these flags may start with a hyphen.
FREE_TEXT = ("prompt", "stop", "separator", "where", "api_key", "require", "ban", "pattern")
STRAY_WORD = "Quote a value that has spaces, and repeat a flag for each of its values."


def flag(name: str, kind: Any, help: str | None, **options: Any) -> Flags:
    spelled = {"n": ["-n", "--n"], "assignments": "--set"}.get(name, f"--{name.rstrip('_').replace('_', '-')}")
    parameter = Parameter(spelled, help=help, allow_leading_hyphen=name in FREE_TEXT, **options)
    return {name: Annotated[kind | None, parameter]}


def flags_of(settings: type[Settings], title: str, without: Collection[str] = ()) -> Flags:
    """Returns one flag for each setting. A model stores its own defaults of decoding, so those are not shown."""
    group, flags, is_stored = Group.create_ordered(title), Flags(), settings is Decoding
    for name, field in settings.model_fields.items():
        is_switch, help = field.annotation is bool, field.description
        if not (is_stored or is_switch or field.default in (None, [])):
            help = f"{help} Default: {field.default}."
        negative = f"--no-{name}" if is_stored and is_switch else ()
        if name not in without:
            flags |= flag(name, _plain(field.annotation), help, negative=negative, group=group)
    return flags


def _plain(annotation: Any) -> Any:
    """Returns a setting's type without its constraints, which the settings classes check with better messages."""
    if any(get_origin(each) is list for each in (annotation, *get_args(annotation))):
        return list[str]
    if get_origin(annotation) in (Literal, Union):
        return str
    kind = next((kind for kind in get_args(annotation) if kind is not type(None)), annotation)
    return str if kind is int else kind  # As an int, cyclopts would round 2.5 instead of refusing it.


def passed_on(flags: Flags) -> Any:
    """Returns the annotation of one parameter that takes all these flags. `flag_values` makes keywords of it."""
    fields = [(name, annotation, None) for name, annotation in flags.items()]
    together = dataclasses.make_dataclass("Flags", fields, kw_only=True)
    together.__module__ = __name__  # Python 3.11 would put it in `types`, and cyclopts skips built-in classes.
    return Annotated[together | None, Parameter(name="*")]


QUIET = flag("quiet", bool, "Hide progress and notes. Warnings still show.")
LM = flag("lm", str, "The folder that the model's base LM has moved to.")
CONFIG = flag("config", str, "A TOML file of training settings. Flags override it.")
CONFIG |= flag("assignments", list[str], "Any training setting, as KEY=VALUE. Repeatable.")
VALID = flag("valid", str, "A table of validation rows. By default some of the training rows are held out.")
METRICS = flag(
    "metric",
    list[str],
    "A metric: bleu, chrf, rouge, cider, distinct, repetition, accuracy, faithfulness or passed; with a model also "
    "perplexity, word_perplexity, ranking or input_use. Repeatable. The default follows the columns.",
)
METRICS |= flag("classifier", str, "For accuracy: a table of real labelled texts, or a model's name.")
EVIDENCE = flag("input", list[str], "An input, as COL or COL:KIND. Repeatable. By default all that can support a text.")
EVIDENCE |= flag("ignore", list[str], "A column that is no input, and so supports no text. Repeatable.")
_MUST_STATE = "A column that each text must state. Repeatable. By default the model's, or those most texts state."
EVIDENCE |= flag("must_state", list[str], _MUST_STATE)
# The help shows the groups in this order.
TRAINING = VALID | CONFIG | QUIET | flags_of(TrainFlags, "Training", without=Reading.model_fields)
COMPARED = {name: TRAINING[name] for name in TRAINING if name not in ("method", "lm", "from_")}
DECODING = flags_of(Decoding, "Decoding (the model stores the defaults)")
TABLE = flags_of(Reading, "Reading the table")
SHEET = flags_of(Reading, "Reading the sheet", without=["split", "where", "as_is", "download", "skip_broken"])
RUNNING = flags_of(Running, "Running the model, and judging its texts")

AppFlags: Any = passed_on(CONFIG | SHEET)
TrainingFlags: Any = passed_on(TRAINING | TABLE)
GenerateFlags: Any = passed_on(QUIET | DECODING | RUNNING | TABLE)
CheckFlags: Any = passed_on(EVIDENCE | QUIET | flags_of(Judging, "Judging the texts") | TABLE)
CalibrateFlags: Any = passed_on(EVIDENCE | QUIET | flags_of(JudgeChoice, "Judging the texts") | TABLE)
ServeFlags: Any = passed_on(QUIET | flags_of(Serving, "The server and its limits") | RUNNING)
ExportFlags: Any = passed_on(VALID | LM | QUIET | flags_of(Exporting, "The format"))
PushFlags: Any = passed_on(LM | QUIET)
EvaluateFlags: Any = passed_on(METRICS | QUIET | DECODING | RUNNING | TABLE)
MeasureFlags: Any = passed_on(METRICS | QUIET | TABLE)
CompareFlags: Any = passed_on(METRICS | COMPARED | TABLE)
RateFlags: Any = passed_on(TABLE)

_DATA = "A table: one or more files, a folder, a pattern, an address or a name on the Hub."
Data = Annotated[str, Parameter(help=_DATA, required=True)]
HubName = Annotated[str, Parameter(name="OWNER/NAME", help="The name that the model gets on the Hub.")]
ModelFolder = Annotated[str, Parameter(name="DIR", help="A model folder, or its name on the Hugging Face Hub.")]
TextColumn = Annotated[str, Parameter(help="The column with the texts.")]
Overwrite = Annotated[
    bool, Parameter(help="Let --out replace a file that is neither the table nor an unchanged output of graftlm.")
]
AsJson = Annotated[bool, Parameter(help="Print the results as JSON.")]
Device = Annotated[str, Parameter(help="Where the model runs: auto, cpu, cuda, cuda:N or mps. Default: auto.")]
Public = Annotated[bool, Parameter(help="Let anyone get the model from the Hub. By default it is private.")]
Workers = Annotated[
    int | None, Parameter(help="Run on Ray with this many workers, from Parquet shards to the folder --out.")
]
Explain = Annotated[bool, Parameter(help="Say which path decodes, and why it is not a faster one.")]


def flag_values(flags: Any, **others: Any) -> dict[str, Any]:
    """Returns the flags that the user gave, with the values of `--set`, as keyword arguments."""
    given = {key: value for key, value in ((vars(flags) if flags else {}) | others).items() if value is not None}
    assigned = read_assignments(given.pop("assignments", []))
    arguments = ("data", "out", "unpaired", "overwrite", "resume", "push", "public", "test", *VALID, *CONFIG, *QUIET)
    if key := next((key for key in assigned if key in (*arguments, *METRICS, *others)), None):
        raise SettingError(f"{key!r} is no setting, but an argument of the command.", "Give it as its --help says.")
    return merge(with_schemas_read(given), assigned)


def all_files(words: Sequence[str]) -> str | list[str]:
    """A shell turns a pattern into several words."""
    if stray := next((word for word in words[1:] if not (re.search(r"[./\\]", word) or Path(word).exists())), None):
        raise SettingError(f"Unexpected word {stray!r}.", STRAY_WORD)
    return list(words) if len(words) > 1 else words[0]


def check_files(data: str | list[str] | None, out: str | None = None) -> None:
    """Refuses a missing table or an output that cannot be written, before the slow import of torch."""
    from graftlm.tables.io.sources.find import check_exists
    from graftlm.tables.io.writers import check_writable

    if data:
        check_exists(data)
    if out:
        check_writable(user_path(out))
