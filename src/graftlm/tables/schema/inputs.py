"""Chooses which columns are inputs, and of what kind."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from graftlm.config.settings import TrainFlags
from graftlm.core.errors import DataError, Remark, SettingError, choices
from graftlm.tables.layouts.base import Wanted
from graftlm.tables.schema.fields import KINDS, split_target
from graftlm.tables.schema.kinds import Inferred, infer_kind, kind_flag
from graftlm.tables.schema.misleading import ColumnScreen, Ground, Reason
from graftlm.tables.table import Table, match_column


@dataclass(frozen=True)
class Schema:
    targets: dict[str, str | None]  # Each column to write, with the kind that the user gave it.
    group: str | None
    inputs: dict[str, tuple[str, str]]  # Each input column, with its kind and the reason for that kind.
    left_out: dict[str, str]  # Each column that is left out, with the reason as a `Remark`.
    doubts: list[str] = field(default_factory=list)  # Each guess that may well be wrong, and how to overrule it.
    constants: dict[str, str] = field(default_factory=dict)  # The value of each constant column that the texts quote.

    @property
    def target(self) -> str:
        return next(iter(self.targets))

    @property
    def has_fields(self) -> bool:
        """Whether more is written than one text."""
        return len(self.targets) > 1 or self.targets[self.target] not in (None, "text")


def named_columns(flags: TrainFlags) -> list[str]:
    """Returns the names that the header should have, which tell it from title rows."""
    return [name for name in (*_target_names(flags), flags.group, *flags.ignore) if name]


def _target_names(flags: TrainFlags) -> list[str]:
    return [split_target(word)[0] for word in flags.targets]


def wanted_columns(flags: TrainFlags, trains: bool = True) -> Wanted:
    typed = [name for word in (*flags.input, *flags.kind) for name in (word, word.rpartition(":")[0])]
    others = [*typed, flags.group, *flags.ignore, *flags.must_state, *getattr(flags, "columns", ())]
    first, *more = _target_names(flags) or [""]
    return Wanted(first, list(filter(None, others)), trains, more)


def find_targets(table: Table, flags: TrainFlags) -> dict[str, str | None]:
    targets: dict[str, str | None] = {}
    for word in flags.targets:
        name, kind = (word, None) if match_column(word, table.columns) else split_target(word)
        if not match_column(name, table.columns) and match_column((parts := word.rpartition(":"))[0], table.columns):
            raise SettingError(f"The target {word} cannot be of the kind {parts[2]!r}.", choices(parts[2], KINDS))
        if (name := table.find(name)) in targets:
            raise SettingError(f"{name!r} is named twice as a target.", "Name it once.")
        targets[name] = kind
    return targets


class Roles(NamedTuple):
    """The columns that the user has named."""

    targets: dict[str, str | None]
    group: str | None
    others: list[str]  # Those that may be inputs.
    asked: dict[str, str | None]  # By --input, each with the kind that it was given.
    stated: dict[str, str | None]  # By --kind.


def find_roles(table: Table, flags: TrainFlags) -> Roles:
    """Refuses a name that is no column, or that has two roles."""
    if flags.target is None:
        fix = f"Name the column to write with --target. {table.no_header or choices('', table.columns)}"
        raise SettingError("No target is named.", fix, table.no_header.code)
    targets = find_targets(table, flags)
    group = table.find(flags.group) if flags.group else None
    ignored = {table.find(name) for name in flags.ignore}
    roles = dict.fromkeys(ignored, "ignored") | {group: "the group"} | dict.fromkeys(targets, "the target")
    if taken := next((name for name in targets if name == group or name in ignored), None):
        raise SettingError(f"{taken!r} is the target, so it cannot also be ignored or be the group.", "Name it once.")
    asked = dict(_split_kind(table, word) for word in flags.input)
    stated = dict(_split_kind(table, word) for word in flags.kind)
    if bare := next((name for name, kind in stated.items() if not kind), None):
        raise SettingError(f"{bare!r} names no kind.", f"Write it as --kind COL:KIND, such as {bare}:label.")
    if clash := next((name for name in asked | stated if name in roles), None):
        raise SettingError(f"{clash!r} is {roles[clash]}, so it cannot also be an input.", "Name it once.")
    return Roles(targets, group, [name for name in table.columns if name not in roles], asked, stated)


def choose_schema(table: Table, flags: TrainFlags) -> Schema:
    targets, group, others, asked, stated = find_roles(table, flags)
    target = _longest(table, list(targets))  # The inputs are judged against the target that says the most.
    free = [name for name in others if name not in asked | stated]
    screen = ColumnScreen(table, target, list(stated), every_row=bool(flags.teacher))
    unnamed = dict.fromkeys(free, Reason("--input does not name it"))
    reasons = unnamed if asked else _useless(screen, free, len(others) == 1, targets)
    wanted = (asked or dict.fromkeys(name for name in others if name not in reasons)) | stated
    if not wanted:
        listed = "".join(f" {name!r} is left out: {reason.text}." for name, reason in reasons.items())
        fix = "Add one, or name it with --input."
        raise DataError(f"{table.name} has no input column beside {target!r}.{listed}", fix, "no_inputs")
    inputs = {name: Inferred(kind, "as given") if kind else infer_kind(table, name) for name, kind in wanted.items()}
    options = getattr(flags, "columns", {})
    if table.recognises("columns"):
        named = {match_column(name, others) for name in (*flags.must_state, *options)}
        reasons |= _misleading(screen, inputs, [name for name in free if name in inputs and name not in named])
    settled = {match_column(name, others) for name in options if "day_first" in options[name]}
    kept = {name: found for name, found in inputs.items() if name not in reasons}
    constants = {name: value for name, value in screen.constants.items() if name in reasons}
    return Schema(
        targets,
        group,
        inputs={name: (found.kind, found.reason) for name, found in kept.items()},
        left_out={name: _explained(name, reasons[name], inputs.get(name)) for name in others if name in reasons},
        doubts=[found.doubt for name, found in kept.items() if found.doubt and name not in settled] + screen.doubts,
        constants={name: value for name, value in constants.items() if screen.is_quoted(name, 1)},
    )


def _useless(screen: ColumnScreen, free: list[str], is_alone: bool, targets: Iterable[str]) -> dict[str, Reason]:
    reasons = {name: reason for name in free if (reason := screen.why_useless(name, is_alone))}
    for other in (ColumnScreen(screen.table, name, ()) for name in targets if name != screen.target):
        reasons |= {name: Reason(f"it is a copy of {other.target!r}") for name in free if other.is_copy(name)}
    return reasons


def _longest(table: Table, names: list[str]) -> str:
    return max(names, key=lambda name: sum(len(str(row.get(name))) for row in table.rows[:500]))


def _misleading(screen: ColumnScreen, inputs: dict[str, Inferred], candidates: list[str]) -> dict[str, Reason]:
    """If no input would be left, the guesses give way, and then the rest."""
    kinds = [found.kind for found in inputs.values()]
    reasons = {name: reason for name in candidates if (reason := screen.why_misleading(name, kinds))}
    if len(reasons) < len(inputs):
        return reasons
    weakest = min(reason.ground.value for reason in reasons.values())
    staying = [name for name, reason in reasons.items() if reason.ground.value == weakest]
    screen.doubts += [
        f"{name!r} stays an input for want of a better one, although {reasons[name].text}. Name others with --input."
        for name in staying
    ]
    return {name: reason for name, reason in reasons.items() if name not in staying}


def _explained(name: str, reason: Reason, found: Inferred | None) -> Remark:
    fix = f"(a guess: {kind_flag(name, found.kind if found else reason.kind)} keeps it)"
    remark = reason.text if isinstance(reason.text, Remark) else Remark(reason.text)
    return Remark(remark.fault, f"{remark.fix} {fix}".strip(), remark.code) if reason.ground is Ground.GUESS else remark


def _split_kind(table: Table, word: str) -> tuple[str, str | None]:
    """Parses COL or COL:KIND, where COL may itself hold a colon."""
    name, colon, kind = word.rpartition(":")
    if not colon or match_column(word, table.columns):
        return table.find(word), None
    return table.find(name), kind
