"""Finds the threshold that keeps a risk, from a table of texts that the user has marked right or wrong."""

from collections.abc import Callable, Mapping
from typing import Any

from graftlm.checking.check import Texts
from graftlm.config.judging import Judging
from graftlm.config.settings import TrainSettings
from graftlm.core.cells import fingerprint
from graftlm.core.errors import DataError, ResourceError
from graftlm.core.messages import note, warn
from graftlm.core.result import Assessment
from graftlm.model.verdicts import Assessor, needed_roles
from graftlm.tables.schema.kinds import shell_word
from graftlm.tables.table import Table
from graftlm.tables.values.marks import read_marks
from graftlm.verdict.calibration import CONFIDENCE, Calibration, least_risk, lowest_threshold, more_texts, percent
from graftlm.verdict.checker import NO_JUDGE


def calibrate_table(
    table: Table,
    label: str,
    risk: float,
    assessor: Assessor | None,
    settings: TrainSettings,
    judging: Judging,
    store: Callable[[str, Calibration], None] | None,
) -> dict[str, Any]:
    """Takes a table from `open_texts`. `store` keeps a target's calibration in the model, if there is one."""
    label = table.find(label)
    marks, texts = read_marks(table, label), Texts(table, assessor, settings, judging, label)
    if not (marks := _distinct(texts, marks)):
        raise DataError(f"{table.name} has no text with a label in {label!r}.", "Write right or wrong beside some.")
    note("The risk holds only if the labelled texts were picked at random, and later texts are written as they were.")
    found, judging = texts.assess(marks), texts.checker.panel.judging
    marked = [(found[index].score, right) for index, right in marks.items()]
    # An API may answer next time, so a wrong text that it failed on counts as one that would have passed.
    unchecked = _unchecked(table, found, judging)
    _require_judges(texts, found)
    worst = [
        (1.0 if judging.judge_url and index in unchecked and not right else found[index].score, right)
        for index, right in marks.items()
    ]
    threshold = lowest_threshold(worst, risk)
    passes = [right for score, right in marked if threshold and score >= threshold]
    # A model would not require what --must-state does, so its own scores would be others.
    is_stored = bool(threshold and store and not settings.must_state)
    if threshold and store and assessor and is_stored:
        judges = texts.checker.panel.names(needed_roles(assessor.spec, assessor.columns))
        store(texts.target, Calibration(threshold=threshold, risk=risk, texts=len(marks), judges=judges))
    result = {
        "threshold": threshold,
        "risk": risk,
        "confidence": CONFIDENCE,
        "texts": len(marks),
        "wrong": sum(not right for right in marks.values()),
        "unchecked": len(unchecked),
        "passed": len(passes),
        "passed_wrong": passes.count(False),
        "pass_share": len(passes) / len(marks),
        "more_texts": 0 if threshold else more_texts(worst, risk),
        "least_risk": least_risk(worst),
        "stored": is_stored,
    }
    return result | {"message": f"{_finding(result)}\n{_advice(result, texts, settings, label)}"}


def _distinct(texts: Texts, marks: Mapping[int, bool]) -> dict[int, bool]:
    """A copy of a row and its text is no further evidence. If copies have both labels, the text counts as wrong."""
    first, kept = dict[str, int](), dict[int, bool]()
    for index in (usable := [index for index in marks if index in texts.rows]):
        at = first.setdefault(fingerprint([texts.rows[index], " ".join(texts.texts[index].split())]), index)
        kept[at] = kept.get(at, True) and marks[index]
    if len(kept) < len(usable):
        note(f"{len(usable) - len(kept)} labelled row(s) repeat another row and its text, so they count only once.")
    return kept


def _require_judges(texts: Texts, found: Mapping[int, Assessment]) -> None:
    """Once a missing judge loads, texts pass that no label has vouched for."""
    panel, has_pictures = texts.checker.panel, any(column.kind == "image" for column in texts.columns.specs())
    is_blind = has_pictures and panel.name("pictures") and not panel.for_pictures()
    if is_blind or any(NO_JUDGE in each.problems for each in found.values()):
        raise ResourceError(
            "A judge that these texts need did not load, so no threshold would hold.", "See the warning."
        )


def _unchecked(table: Table, found: Mapping[int, Assessment], judging: Judging) -> set[int]:
    """What a picture fails to confirm is unchecked too, but it has a score, which a threshold may let pass."""
    unscored = {at: each for at, each in found.items() if not each.score}
    problems = {at: p for at, each in unscored.items() for p in reversed(each.problems) if p.kind == "unchecked"}
    if problems:
        first = f"The first is {table.where(min(problems))}: {problems[min(problems)].message}"
        if len(problems) == len(found):
            raise DataError(f"No labelled text could be checked, so there are no scores to calibrate. {first}")
        counted = "none passes"
        if judging.judge_url:
            counted = "the right ones count as flagged, and the wrong ones as passed"
        warn(f"{len(problems)} of {len(found)} labelled texts could not be checked, so {counted}. {first}")
    return set(problems)


def _finding(result: Mapping[str, Any]) -> str:
    promise = f"with {CONFIDENCE:.0%} confidence, at most {percent(result['risk'])} of the passed texts are wrong"
    read = f"Of {result['texts']} labelled texts, {result['wrong']} are wrong."
    if not result["threshold"]:
        return f"{read} They show no threshold at which, {promise}. Nothing was stored."
    return (
        f"{read} At a threshold of {result['threshold']}, {result['passed']} pass, and {result['passed_wrong']} of "
        f"those are wrong. So about {result['pass_share']:.0%} of such texts will pass, and {promise}."
    )


def _advice(result: Mapping[str, Any], texts: Texts, settings: TrainSettings, label: str) -> str:
    if result["stored"]:
        return f"The model now uses that threshold for {texts.target!r}."
    if result["threshold"]:
        learned = [] if texts.assessor or settings.must_state else texts.checker.lexicon.must_state or []
        # Another table may teach other fields. Naming a field within a cell would change how that cell is read.
        pinned = learned if set(learned) <= set(texts.columns.names) else []
        flags = "".join(f" --must-state {shell_word(field)}" for field in pinned)
        first = f"Where a table has the labels, check it with --ignore {shell_word(label)}."
        if texts.assessor:
            first = "It was not stored, since the model does not use --must-state."
        return f"{first} Add this to the flags of `graftlm check`: --threshold {result['threshold']}{flags}"
    more = (
        f"Read about {result['more_texts']} more, picked at random, and calibrate again."
        if result["more_texts"]
        else "Too many of the best-scored texts are wrong or flagged for more reading to help."
    )
    more += f" These texts are enough for --risk {least}." if (least := result["least_risk"]) else ""
    if earlier := texts.checker.calibration:
        more += f" The model keeps its earlier threshold of {earlier.threshold} for a risk of {percent(earlier.risk)}."
    return more
