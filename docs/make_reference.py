"""Writes docs/reference from the code: python docs/make_reference.py

Every description there is a docstring or a help text in the source, so that is where to improve one.
"""

import ast
import inspect
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, Literal, get_args, get_origin

from cyclopts import Argument

import graftlm
from graftlm.cli import make_app
from graftlm.config.base import Settings
from graftlm.config.exporting import Exporting
from graftlm.config.judging import Judging
from graftlm.config.rules import Rules
from graftlm.config.serving import Serving
from graftlm.config.settings import Decoding, Reading, Running, TrainFlags, TrainSettings
from graftlm.core import errors
from graftlm.core.errors import GraftError
from graftlm.encoders.base import encoders
from graftlm.evaluation import report
from graftlm.evaluation.faithfulness import OF_VERDICTS, row_metrics
from graftlm.evaluation.metrics import metrics
from graftlm.methods.base import methods
from graftlm.training.objectives.preference import Preferring

FOLDER = Path(__file__).parent / "reference"
SOURCE = Path(graftlm.__file__).parent
NOTICE = "<!-- `make docs` writes this page from the code. Change the docstrings, and not this file. -->"
ERRORS = {kind.__name__: kind for kind in vars(errors).values() if GraftError in getattr(kind, "__mro__", ())}
ATTRIBUTE = re.compile(
    r"""
    ((?:^[ ]{4}\#.*\n)*)                             # the comment above it
    ^[ ]{4}(?:[ ]{4}self\.)?([a-z]\w*)(?::|[ ]=).*?  # its name, in the class or on self
    (?:[ ]{2}\#[ ](.*))?$                            # the comment beside it
    (?:\n[ ]{4}"{3}((?s:.*?))"{3})?                  # the docstring below it
    """,
    re.MULTILINE | re.VERBOSE,
)

# A setting is listed in the first section whose class has it, so a base class comes before its subclasses.
SECTIONS: dict[str, type[Settings]] = {
    "Reading": Reading,
    "Rules": Rules,
    "Judging": Judging,
    "Training": TrainFlags,
    "More training settings": TrainSettings,
    "Rejected texts": Preferring,
    "Decoding": Decoding,
    "Running": Running,
    "Serving": Serving,
    "Exporting": Exporting,
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def summary(text: str | None) -> str:
    """Returns a docstring's first paragraph, on one line."""
    return " ".join((text or "").strip().split("\n\n")[0].split())


def is_built_in(item: Any) -> bool:
    return item.__module__.startswith("graftlm.")


def classes_with(settings: type[Settings], name: str) -> list[Any]:
    """Returns the class and its bases that have a setting. The last one declares it."""
    return [base for base in settings.__mro__ if name in getattr(base, "model_fields", ())]


def setting_row(settings: type[Settings], name: str) -> tuple[str, str, str]:
    """Returns a setting's name, default and meaning. A subclass that only changes the default inherits the meaning."""
    field = settings.model_fields[name]
    bases = classes_with(settings, name)
    meaning = summary(next(filter(None, (base.model_fields[name].description for base in bases)), ""))
    literals = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    choices = [str(choice) for literal in literals for choice in get_args(literal)]
    if not all(choice in meaning for choice in choices):
        meaning += f" It takes {listed(choices)}."
    default = "" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`".replace('"', "")
    return f"`{name.rstrip('_')}`", default, meaning


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "A setting is a flag with hyphens, and a keyword in Python with underscores. Those under "
        '"More training settings" have no flag, so give them as `--set KEY=VALUE`. '
        "A model stores its own defaults for decoding. `--no-steer` and `--no-check` turn those two off. "
        "[Training](../training.md#settings) shows how to keep settings in a file."
    )
    shown = set[tuple[type, str]]()
    for title, settings in SECTIONS.items():
        declared = [(classes_with(settings, name)[-1], name) for name in settings.model_fields if name != "own"]
        rows = [setting_row(settings, name) for base, name in declared if (base, name) not in shown]
        shown.update(declared)
        yield f"## {title}"
        yield table(["Setting", "Default", "Meaning"], rows)


def section_of(argument: Argument) -> str | None:
    """Returns the section of the settings page that describes a flag, if it was made from a setting."""
    if argument.keys:
        for title, settings in SECTIONS.items():
            field = settings.model_fields.get(argument.keys[-1])
            if field and (argument.parameter.help or "").startswith(field.description):
                return title
    return None


def argument_row(argument: Argument) -> tuple[str, str]:
    name = argument.name + ("..." if argument.is_var_positional() else "")
    return f"`{name}`", summary(argument.parameter.help) + (" Required." if argument.required else "")


def commands_page() -> Iterator[str]:
    app = make_app()
    commands = {
        name: [each for each in app[name].assemble_argument_collection(parse_docstring=True) if each.show]
        for name in app
        if not name.startswith("-")
    }
    uses = Counter(argument_row(each) for arguments in commands.values() for each in arguments if not section_of(each))
    yield "# Commands"
    yield "`graftlm COMMAND --help` prints the same, with every flag in full."
    for name, arguments in commands.items():
        yield f"## {name}"
        yield summary(app[name].help)
        rows = [argument_row(each) for each in arguments if not section_of(each)]
        if own := [row for row in rows if uses[row] == 1]:
            yield table(["Argument", "Meaning"], own)
        if shared := [row[0] for row in rows if uses[row] > 1]:
            yield f"[Shared arguments](#shared-arguments): {', '.join(shared)}."
        # A lone match is a setting that two sections have, such as the device.
        if titles := [title for title, count in Counter(map(section_of, arguments)).items() if title and count > 1]:
            yield "Settings: " + ", ".join(f"[{title}](settings.md#{title.lower()})" for title in titles) + "."
    yield "## Shared arguments"
    yield table(["Argument", "Meaning"], (row for row in uses if uses[row] > 1))


def introduction(item: Any) -> str:
    """Returns what a registered class says of itself, or else what its file says."""
    return summary(item.__doc__ or sys.modules[item.__module__].__doc__)


def options_table(classes: Mapping[str, Any]) -> str:
    owners = defaultdict(list)
    for name, item in classes.items():
        for option in item.Options.model_fields:
            owners[setting_row(item.Options, option)].append(name)
    rows = ((option, listed(names), *rest) for (option, *rest), names in owners.items())
    return table(["Option", "Of", "Default", "Meaning"], rows)


def options_page() -> Iterator[str]:
    kinds = {name: item for name, item in sorted(encoders.all().items()) if is_built_in(item)}
    known = {name: item for name, item in sorted(methods.all().items()) if is_built_in(item)}
    yield "# Options of input kinds and methods"
    yield "## Input kinds"
    yield "Give one as `--set columns.NAME.OPTION=VALUE` for a column, or as `--set kinds.KIND.OPTION=VALUE`."
    yield options_table(kinds)
    yield "## Methods"
    yield table(["Method", "Meaning"], ((f"`{name}`", introduction(item)) for name, item in known.items()))
    yield "Give an option as `--set OPTION=VALUE`."
    yield options_table(known)


def metrics_page() -> Iterator[str]:
    registered = metrics.all() | row_metrics.all()
    meanings = {name: introduction(getattr(item, "func", item)) for name, item in registered.items()}
    names = defaultdict(list)
    for name, meaning in (report.OF_LIKELIHOOD | meanings | OF_VERDICTS).items():
        names[meaning].append(name)
    yield "# Metrics"
    yield "`evaluate`, `measure` and `compare` take these as `--metric NAME`. A share is given as a percentage."
    yield table(["Metric", "Meaning"], ((listed(names[meaning]), meaning) for meaning in names))
    yield f"These need a model, so `measure` lacks them: {listed(report.OF_LIKELIHOOD)}. A group names several at once."
    yield table(["Group", "Metrics"], ((f"`{name}`", listed(members)) for name, members in report.GROUPS.items()))


def narrow_codes() -> dict[str, str]:
    """Returns the codes that errors are given where they are made, each with the code of the error's class."""
    found = {}
    for path in sorted(SOURCE.rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(call, ast.Call) and (kind := ERRORS.get(getattr(call.func, "id", ""))):
                given = [*call.args[2:], *(keyword.value for keyword in call.keywords if keyword.arg == "code")]
                found |= {code.value: kind.code for code in given if isinstance(code, ast.Constant)}
    return dict(sorted(found.items()))


def errors_page() -> Iterator[str]:
    narrow = narrow_codes()
    yield "# Error codes"
    yield (
        "Every `graftlm.GraftError` has a `code`. Test that, because the wording of a message may change. "
        "Some errors have a narrower code in place of the general one."
    )
    rows = (
        (f"`{kind.code}`", listed(code for code in narrow if narrow[code] == kind.code), summary(kind.__doc__))
        for kind in ERRORS.values()
    )
    yield table(["Code", "Narrower codes", "Meaning"], rows)


def call_of(name: str, function: Any) -> str:
    """Returns a signature without `self` and the annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def described_attributes(kind: type) -> Iterator[tuple[str, str]]:
    """Yields a class's attributes, each with the docstring below it, or the comment beside it or above it."""
    for above, name, beside, below in ATTRIBUTE.findall(inspect.getsource(kind)):
        yield f"`{name}`", summary(below or beside or above.replace("    # ", ""))


def members_table(kind: type) -> str:
    """A member that the code does not describe is not meant for users."""
    rows = list(described_attributes(kind))
    for name, stored in vars(kind).items():
        if not name.startswith("_") and isinstance(stored, FunctionType | property | classmethod | type):
            member = getattr(kind, name)
            shown = call_of(name, member) if inspect.isroutine(member) else name
            rows.append((f"`{shown}`", " ".join((member.__doc__ or "").split())))
    return table(["Member", "Meaning"], ((name, meaning) for name, meaning in rows if meaning))


def python_page() -> Iterator[str]:
    public = {name: getattr(graftlm, name) for name in graftlm.__all__}
    yield "# Python reference"
    yield "These names of `graftlm` are its public API. The [Python page](../python.md) shows how to use them."
    for name, item in public.items():
        if inspect.isfunction(item):
            yield from (f"## {name}", f"`graftlm.{call_of(name, item)}`", inspect.getdoc(item) or "")
    for name, item in public.items():
        if inspect.isclass(item):
            yield from (f"## {name}", inspect.getdoc(item) or "")
            if name != "GraftError":
                yield members_table(item)


def pages() -> dict[str, str]:
    """Returns each page's text, by its file's name."""
    makers = (commands_page, settings_page, options_page, metrics_page, errors_page, python_page)
    blocks = {f"{make.__name__.removesuffix('_page')}.md": list(make()) for make in makers}
    links = "\n".join(f"- [{title.removeprefix('# ')}]({name})" for name, (title, *_) in blocks.items())
    blocks["README.md"] = ["# Reference", links]
    return {name: "\n\n".join([NOTICE, *each]) + "\n" for name, each in blocks.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
