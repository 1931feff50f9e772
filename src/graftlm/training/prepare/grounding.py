"""Keeps training from teaching invention, or omission.

A sentence that no input supports teaches a model to make such things up, and a cell that its text does not state
teaches it to skip cells. But whatever is left out is lost to the style, so only clear findings count here: a text that
would get a review for lack of confidence is learned whole.

Each target that is a text is checked against the row by itself.
"""

import random
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from graftlm.core.errors import DataError
from graftlm.core.messages import note, progress, shorten, warn
from graftlm.core.views import sample
from graftlm.facts.lexicon import Reader
from graftlm.facts.rows import Fact
from graftlm.facts.words import Span, sentence_spans, sentences_at, without, words
from graftlm.tables.examples import Example
from graftlm.training.plan import Plan
from graftlm.training.prepare.base import Examples, RunContext, preparation
from graftlm.verdict.checker import Checker
from graftlm.verdict.evidence import Evidence
from graftlm.verdict.support import Finding

FEWEST_TEXTS, MOST_TEXTS = 50, 5000  # By default, only a table within these is grounded, since checking is slow.
# If less than this share of a sample's characters is supported, checking the other texts would tell little.
TRIAL_TEXTS, LEAST_SUPPORTED = 24, 0.2
TIMED_TEXTS = 8


@dataclass(frozen=True)
class Grounded:
    """What is left out of one text."""

    text: str
    unsupported: Sequence[Span] = ()  # The sentences that the inputs clearly do not support.
    sentences: Sequence[Span] = ()  # Those of them that go.
    omitted: Collection[str] = ()  # The cells that it should state, and does not.
    mentioned: Collection[str] = ()  # The cells that it has a phrase of.


GroundedTexts = Mapping[str, Grounded]  # A reference's texts, by their targets.


def supported_share(found: Sequence[Grounded]) -> float:
    unsupported = sum(end - start for each in found for start, end in each.unsupported)
    return 1 - unsupported / max(1, sum(len(each.text) for each in found))


def _texts(plan: Plan, example: Example) -> dict[str, tuple[str, Evidence, Checker]]:
    """Pictures and sounds are not consulted. They are slow to judge, and what they fail to confirm may be true."""
    assessor = plan.assessor
    return {
        name: (text, replace(assessor.evidence(example.inputs, name), pictures=()), assessor.checkers[name])
        for name, text in plan.spec.codec.split(example.references[0]).items()
        if text and name in assessor.checkers
    }


def has_judge(plan: Plan) -> bool:
    """Which judge is needed depends on the rows, so this looks at the first that has a text."""
    rows = (_texts(plan, example).values() for example in plan.dataset.train)
    first = next((list(texts) for texts in rows if texts), [])
    return all(checker.has_judge(text, evidence) for text, evidence, checker in first)


def why_not_grounded(plan: Plan) -> str | None:
    settings, texts = plan.settings, plan.samples
    if settings.ground is False or not plan.method_spec.trains or not (settings.ground or settings.for_facts):
        return "that is turned off"
    if not plan.spec.lexicons:
        return "no target is a text"
    if not settings.ground and plan.why_no_facts:
        return plan.why_no_facts
    if not settings.ground and not FEWEST_TEXTS <= texts <= MOST_TEXTS:
        return f"the default is to check tables of {FEWEST_TEXTS} to {MOST_TEXTS:,} texts"
    if not settings.strip_html and plan.dataset.has_html:
        return "they hold HTML, which would lose tags; --strip-html removes it"
    return None if has_judge(plan) else "no judge is loaded"


def _applies(_: Examples, context: RunContext) -> bool:
    plan, reason = context.plan, why_not_grounded(context.plan)
    if reason and (plan.settings.ground or (plan.states_facts and plan.settings.ground is None)):
        note(f"The texts are learned as they are, with any claims that no input supports: {reason}.")
    return not reason


@preparation("grounding", order=50, applies=_applies)
def ground(examples: Examples, context: RunContext) -> Examples:
    """Returns training and validation rows that agree with their texts, as far as there is time to check."""
    plan, count = context.plan, sum(len(example.references) for example in examples.train)
    singles = [replace(e, references=[text]) for e in (*examples.train, *examples.valid) for text in e.references]
    found = _check_in_time(context, singles, random.Random(0).sample(range(count), min(count, TRIAL_TEXTS)), 4)
    share = supported_share([each for texts in found.values() for each in texts.values()])
    if whole := checks_all(plan, share):
        found |= _check_in_time(context, singles, [index for index in range(len(singles)) if index not in found], 1)
        if unchecked := len(singles) - len(found):
            warn(f"There was no time to check {unchecked} of {len(singles)} texts, which are learned as they are.")
    else:
        found = {index: _unchecked(plan, example) for index, example in enumerate(singles)}
        warn(
            f"The inputs support only {share:.0%} of a sample of the texts, which is too little to learn from. So a "
            "sentence is kept if it adds a required fact, whatever else it says, and the model will still make "
            "things up. Add columns with what the texts say; `graftlm inspect` has examples."
        )
    by_index = [found.get(index, {}) for index in range(len(singles))]
    left = [_what_is_left(plan, *pair) for pair in zip(singles, by_index, strict=True)]
    train, valid = list(filter(None, left[:count])), list(filter(None, left[count:]))
    if not train:
        fix = "Train with --set ground=false."
        raise DataError("No training text states any of its inputs.", fix, "nothing_grounded")
    _report(plan, by_index[:count], count - len(train))
    return Examples(train, valid, {"grounded": whole})


def checks_all(plan: Plan, supported: float) -> bool:
    """Whether every text is checked, if the inputs support this share of a sample."""
    return supported >= LEAST_SUPPORTED or bool(supported and plan.settings.ground)


def grounded_example(plan: Plan, example: Example, supported: float) -> Example | None:
    """Returns an example's first reference as `ground` leaves it."""
    return _what_is_left(plan, example, (check_example if checks_all(plan, supported) else _unchecked)(plan, example))


def estimate_seconds(plan: Plan, supported: float) -> tuple[float, float]:
    """Returns the time of checking one text, which it measures on a few, and that of grounding the table."""
    examples = sample(plan.dataset.train, TIMED_TEXTS)
    check_example(plan, examples[0])  # The first call loads the model.
    began = time.perf_counter()
    for example in examples:
        check_example(plan, example)
    each = (time.perf_counter() - began) / len(examples)
    texts = plan.samples + sum(len(item.targets) for item in plan.valid)
    return each, 0 if why_not_grounded(plan) else each * (texts if checks_all(plan, supported) else TRIAL_TEXTS)


def _check_in_time(
    context: RunContext, examples: Sequence[Example], indices: list[int], first: int
) -> dict[int, GroundedTexts]:
    plan, found = context.plan, dict[int, GroundedTexts]()

    def check(some: Sequence[int]) -> dict[int, GroundedTexts]:
        own = {}
        for index in some:
            own[index] = check_example(plan, examples[index])
            advance()
        return own

    with progress("Checking the training texts", len(indices) // plan.distributed.world_size) as advance:
        for chunk in context.deadline.chunks(indices, first):
            found |= plan.distributed.split_between_processes(chunk, check)
    return found


def _what_is_left(plan: Plan, example: Example, found: GroundedTexts) -> Example | None:
    """A target that loses its whole text counts as not known, as a blank one may."""
    texts = {name: without(each.text, each.sentences) for name, each in found.items()}
    values = plan.spec.codec.split(example.references[0]) | texts
    values = {name: value for name, value in values.items() if value or name not in texts}
    unstated = _unstated_cells(plan, found)
    inputs = {name: cell for name, cell in example.inputs.items() if name not in unstated}
    return replace(example, inputs=inputs, references=[plan.spec.codec.join(values)]) if values and inputs else None


def _unstated_cells(plan: Plan, found: GroundedTexts) -> set[str]:
    """A cell stays if another text has it. All stay beside a target that is no text, which may follow from any."""
    if len(plan.spec.lexicons) < len(plan.spec.fields):
        return set()
    omitted = {name for each in found.values() for name in each.omitted}
    return omitted - {name for each in found.values() for name in each.mentioned if name not in each.omitted}


def check_example(plan: Plan, example: Example) -> GroundedTexts:
    """Checks each text of the example's first reference."""
    return {name: _check(*text) for name, text in _texts(plan, example).items()}


def check_claims(plan: Plan, example: Example) -> GroundedTexts:
    """Finds only the `unsupported` sentences. That is much quicker for a row with many facts."""
    return {
        name: Grounded(text, sentences_at(text, (each.problem.span for each in _faults(text, evidence, checker))))
        for name, (text, evidence, checker) in _texts(plan, example).items()
    }


def _faults(text: str, evidence: Evidence, checker: Checker) -> list[Finding]:
    return [each for each in _clear(checker.claims(text, evidence)) if _contradicts(each) or not evidence.unread]


def _check(text: str, evidence: Evidence, checker: Checker) -> Grounded:
    """A sentence that is unsupported but not false stays if the text needs it for a fact, since it may be a flourish.

    The lexicon's phrases only ever keep a sentence or a cell, so they need to prove nothing.
    """
    clear = _faults(text, evidence, checker)
    unsupported = sentences_at(text, (each.problem.span for each in clear))
    dropped = sentences_at(text, (each.problem.span for each in clear if _contradicts(each) or not each.score))
    if not (sound := without(text, dropped)):
        return Grounded(text, unsupported, dropped)

    def omissions(text: str) -> list[str | None]:
        return [finding.problem.column for finding in _clear(checker.facts(text, evidence))]

    reader = Reader(checker.lexicon, evidence.row)
    omitted, idle = omissions(sound), _idle(text, unsupported, dropped, reader)
    if idle and (rest := without(text, dropped + idle)):
        dropped += idle if len(omissions(rest)) <= len(omitted) else []
    elif idle and 0 < len(reader.required) <= len(omitted):  # The whole text is about something else.
        dropped += idle
    # A cell with several facts stays, since some may be stated.
    columns, stated = [fact.column for fact in evidence.row.facts], {fact.column for fact in _stated(reader, sound)}
    cells = [name for name in columns if name in omitted and name not in stated and columns.count(name) == 1]
    mentioned = {fact.column for fact in _mentioned(reader, sound)}
    return Grounded(text, unsupported, sorted(dropped), cells, mentioned)


def _clear(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.problem.kind != "unchecked" and finding.is_clear]


def _contradicts(finding: Finding) -> bool:
    return finding.problem.kind == "contradicted"


def _unchecked(plan: Plan, example: Example) -> GroundedTexts:
    """Takes every sentence for unsupported, without asking the judge."""
    found = {}
    for name, (text, evidence, checker) in _texts(plan, example).items():
        reader, spans = Reader(checker.lexicon, evidence.row), sentence_spans(text)
        found[name] = Grounded(text, spans, _idle(text, spans, [], reader) if reader.required else [])
    return found


def _mentioned(reader: Reader, text: str) -> set[Fact]:
    return {fact for mention in reader.mentions(words(text)) for fact in mention.facts}


def _stated(reader: Reader, text: str) -> set[Fact]:
    return _mentioned(reader, text).intersection(reader.required)


def _idle(text: str, unsupported: Sequence[Span], false: Sequence[Span], reader: Reader) -> list[Span]:
    """Returns the unsupported sentences, other than false ones, that add no required fact to the rest of the text."""
    stated, idle = _stated(reader, without(text, unsupported)), []
    for span in (span for span in unsupported if span not in false):
        if new := _stated(reader, text[slice(*span)]) - stated:
            stated |= new
        else:
            idle.append(span)
    return idle


def _report(plan: Plan, found: Sequence[GroundedTexts], emptied: int) -> None:
    sentences = [each.text[slice(*span)] for texts in found for each in texts.values() for span in each.sentences]
    if sentences:
        note(
            f"Left out {len(sentences)} sentence(s) that no input supports, which empties {emptied} of {len(found)} "
            f"texts, so that the model does not learn to make things up. The first: {shorten(sentences[0], 100)!r}"
        )
    if cells := sum(len(_unstated_cells(plan, texts)) for texts in found):
        note(f"Left out {cells} cell(s) that their text does not state, so that the model does not learn to skip any.")
    if sentences or cells:
        note("--set ground=false trains on the table as it is.")
