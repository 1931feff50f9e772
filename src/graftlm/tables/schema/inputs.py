"""Chooses which columns are inputs, and of what kind."""

from dataclasses import dataclass, field

from graftlm.config.settings import TrainFlags
from graftlm.core.errors import GraftError, choices
from graftlm.tables.layouts.base import Wanted
from graftlm.tables.schema.fields import KINDS, split_target
from graftlm.tables.schema.kinds import Inferred, infer_kind, kind_flag
from graftlm.tables.schema.misleading import Judge, Reason
from graftlm.tables.table import Table, match_column


@dataclass(frozen=True)
class Schema:
    targets: dict[str, str | None]  # Each column to write, with the kind that the user gave it.
    group: str | None
    inputs: dict[str, tuple[str, str]]  # Each input column, with its kind and the reason for that kind.
    left_out: dict[str, str]  # Each column that is left out, with the reason.
    doubts: list[str] = field(
        default_factory=list
    )  # Each guess that may well be wrong, with the flag that overrules it.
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
            raise GraftError(
                f"--target {word}: a target cannot be of the kind {parts[2]!r}. {choices(parts[2], KINDS)}"
            )
        if (name := table.find(name)) in targets:
            raise GraftError(f"{name!r} is named twice as a target. Name it once.")
        targets[name] = kind
    return targets


def choose_schema(table: Table, flags: TrainFlags) -> Schema:
    if flags.target is None:
        raise GraftError(f"Name the column to write with --target. {table.no_header or choices('', table.columns)}")
    targets = find_targets(table, flags)
    target = _longest(table, list(targets))  # The inputs are judged against the target that says the most.
    group = table.find(flags.group) if flags.group else None
    ignored = {table.find(name) for name in flags.ignore}
    roles = dict.fromkeys(ignored, "ignored") | {group: "the group"} | dict.fromkeys(targets, "the target")
    if taken := next((name for name in targets if name == group or name in ignored), None):
        raise GraftError(f"{taken!r} is the target, so it cannot also be ignored or be the group.")
    asked = dict(_split_kind(table, word) for word in flags.input)
    stated = dict(_split_kind(table, word) for word in flags.kind)
    if bare := next((name for name, kind in stated.items() if not kind), None):
        raise GraftError(f"--kind {bare} names no kind. Write it as COL:KIND, such as {bare}:label.")
    if clash := next((name for name in asked | stated if name in roles), None):
        raise GraftError(f"{clash!r} is {roles[clash]}, so it cannot also be an input. Name it once.")
    others = [name for name in table.columns if name not in roles]
    free, judge = [name for name in others if name not in asked | stated], Judge(table, target, list(stated))
    reasons = {
        name: reason
        for name in free
        if (reason := Reason("--input does not name it") if asked else judge.why_useless(name, len(others) == 1))
    }
    for other in (Judge(table, name, ()) for name in targets if name != target):
        reasons |= {
            name: Reason(f"it is a copy of {other.target!r}") for name in free if not asked and other.is_copy(name)
        }
    wanted = (asked or dict.fromkeys(name for name in others if name not in reasons)) | stated
    if not wanted:
        listed = "".join(f" {name!r} is left out: {reason.text}." for name, reason in reasons.items())
        raise GraftError(
            f"{table.name} has no input column beside {target!r}.{listed} Add one, or name it with --input."
        )
    inputs = {name: Inferred(kind, "as given") if kind else infer_kind(table, name) for name, kind in wanted.items()}
    if table.recognises("columns"):
        named = {match_column(name, others) for name in (*flags.must_state, *getattr(flags, "columns", ()))}
        reasons |= _misleading(judge, inputs, [name for name in free if name in inputs and name not in named])
    options = {match_column(name, others): set(keys) for name, keys in getattr(flags, "columns", {}).items()}
    inputs |= {name: inputs[name]._replace(doubt="") for name in inputs if "day_first" in options.get(name, ())}
    doubts = [inputs[name].doubt for name in inputs if inputs[name].doubt and name not in reasons] + judge.doubts
    left_out = {name: _explained(name, reasons[name], inputs.get(name)) for name in others if name in reasons}
    constants = {name: value for name, value in judge.constants.items() if name in reasons and judge.is_quoted(name, 1)}
    kept = {name: (found.kind, found.reason) for name, found in inputs.items() if name not in reasons}
    return Schema(targets, group, kept, left_out, doubts, constants)


def _longest(table: Table, names: list[str]) -> str:
    return max(names, key=lambda name: sum(len(str(row.get(name))) for row in table.rows[:500]))


def _misleading(judge: Judge, inputs: dict[str, Inferred], candidates: list[str]) -> dict[str, Reason]:
    """If no input would be left, the guesses give way, and then the rest."""
    kinds = [found.kind for found in inputs.values()]
    reasons = {name: reason for name in candidates if (reason := judge.why_misleading(name, kinds))}
    if len(reasons) < len(inputs):
        return reasons
    varying = [
        name for name in reasons if name not in judge.constants and not reasons[name].text.startswith("it is a dup")
    ]
    staying = [name for name in varying if reasons[name].is_guess] or varying or list(reasons)
    judge.doubts += [
        f"{name!r} stays an input for want of a better one, although {reasons[name].text}. Name others with --input."
        for name in staying
    ]
    return {name: reason for name, reason in reasons.items() if name not in staying}


def _explained(name: str, reason: Reason, found: Inferred | None) -> str:
    if not reason.is_guess:
        return reason.text
    return f"{reason.text} (a guess: {kind_flag(name, found.kind if found else reason.kind)} keeps it)"


def _split_kind(table: Table, word: str) -> tuple[str, str | None]:
    """Parses COL or COL:KIND, where COL may itself hold a colon."""
    name, colon, kind = word.rpartition(":")
    if not colon or match_column(word, table.columns):
        return table.find(word), None
    return table.find(name), kind
