"""Keeps training from teaching invention, or omission.

A sentence that no input supports teaches a model to make such things up, and a cell that its text does not state
teaches it to skip cells. But whatever is left out is lost to the style, so only clear findings count here: a text that
would get a review for lack of confidence is learned whole.
"""

import random
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from graftlm.core.errors import GraftError
from graftlm.core.messages import note, progress, shorten, warn
from graftlm.core.views import sample
from graftlm.facts.lexicon import Reader
from graftlm.facts.rows import Fact
from graftlm.facts.words import Span, sentence_spans, sentences_at, words
from graftlm.tables.examples import Example
from graftlm.training.clock import NEVER, Deadline
from graftlm.training.plan import Plan
from graftlm.training.tokens import TokenizedDataset
from graftlm.verdict.checker import NO_JUDGE
from graftlm.verdict.evidence import Evidence
from graftlm.verdict.support import Finding

FEWEST_TEXTS, MOST_TEXTS = 50, 5000  # By default, only a table within these is grounded, since checking is slow.
# If less than this share of a sample's characters is supported, checking the other texts would tell little.
TRIAL_TEXTS, LEAST_SUPPORTED = 24, 0.2
TIMED_TEXTS, PROBE_CHARACTERS = 8, 80


@dataclass(frozen=True)
class Support:
    """The sentences of a text that the inputs clearly do not support."""

    text: str
    unsupported: Sequence[Span] = ()
    false: Sequence[Span] = ()  # Those of them that the inputs contradict, or that have a certain fault.


@dataclass(frozen=True)
class Grounded:
    """What is left out of an example."""

    support: Support
    sentences: Sequence[Span] = ()
    columns: Sequence[str] = ()

    def applied_to(self, example: Example) -> Example | None:
        inputs = {name: cell for name, cell in example.inputs.items() if name not in self.columns}
        text = without(self.support.text, self.sentences)
        return replace(example, inputs=inputs, references=[text]) if text and inputs else None


def without(text: str, sentences: Collection[Span]) -> str:
    """Each other sentence keeps its line break and bullet, unless it is now the first."""
    if not sentences:
        return text
    spans = sentence_spans(text)
    starts = [0, *(end for _, end in spans)]
    pieces = (text[start : span[1]] for start, span in zip(starts, spans, strict=False) if span not in sentences)
    return "".join(pieces).strip()


def supported_share(supports: Sequence[Support]) -> float:
    unsupported = sum(end - start for support in supports for start, end in support.unsupported)
    return 1 - unsupported / sum(len(support.text) for support in supports)


def _evidence(plan: Plan, example: Example) -> Evidence:
    """Pictures and sounds are not consulted. They are slow to judge, and what they fail to confirm may be true."""
    return replace(plan.assessor.evidence(example.inputs), pictures=())


def _is_clear(finding: Finding) -> bool:
    return finding.problem.kind != "unchecked" and finding.is_clear


def support_of(plan: Plan, example: Example) -> Support:
    """Checks the example's first text."""
    text, evidence = example.references[0], _evidence(plan, example)
    clear = [finding for finding in plan.checker.claims(text, evidence) if _is_clear(finding)]
    clear = [finding for finding in clear if finding.problem.kind == "contradicted" or not evidence.unread]
    false = [finding for finding in clear if finding.problem.kind == "contradicted" or not finding.score]

    def sentences_of(findings: Sequence[Finding]) -> list[Span]:
        return sentences_at(text, (finding.problem.span for finding in findings))

    return Support(text, sentences_of(clear), sentences_of(false))


def has_judge(plan: Plan) -> bool:
    """Which judge is needed depends on the rows, so this has the start of the first text checked."""
    example = plan.dataset.train[0]
    findings = plan.checker.claims(example.references[0][:PROBE_CHARACTERS], _evidence(plan, example))
    return all(finding.problem != NO_JUDGE for finding in findings)


def why_not_grounded(plan: Plan) -> str | None:
    settings, texts = plan.settings, plan.samples or len(plan.train.target_lengths)
    if settings.ground is False or not plan.method_spec.trains or not (settings.ground or settings.for_facts):
        return "that is turned off"
    if not plan.spec.codec.is_bare:
        return "only a lone target is checked"
    if not settings.ground and not plan.states_facts:
        return "they are open texts, which do not just state their columns"
    if not settings.ground and not FEWEST_TEXTS <= texts <= MOST_TEXTS:
        return f"the default is to check tables of {FEWEST_TEXTS} to {MOST_TEXTS:,} texts"
    if not settings.strip_html and plan.dataset.has_html:
        return "they hold HTML, which would lose tags; --strip-html removes it"
    return None if has_judge(plan) else "no judge is loaded"


def ground(plan: Plan, deadline: Deadline = NEVER, most: Sequence[int] | None = None) -> Plan:
    """Returns a plan whose training and validation rows agree with their texts, as far as there is time to check.

    A run that resumes gives `most`, the `checked` of its first plan, and so checks the same rows.
    """
    if reason := why_not_grounded(plan):
        if plan.settings.ground or (plan.states_facts and plan.settings.ground is None):
            note(f"The texts are learned as they are, with any claims that no input supports: {reason}.")
        return plan
    examples = (*plan.dataset.train, *(item.example for item in plan.valid))
    singles = [replace(example, references=[text]) for example in examples for text in example.references]

    count, check, kept = len(plan.train.target_lengths), partial(_check_all, plan, singles), {}
    trial = random.Random(0).sample(range(count), min(count, TRIAL_TEXTS))
    found: dict[int, Grounded] = {}
    for chunk in deadline.chunks(trial[: most[0] if most else None], 4):
        found |= plan.distributed.split_between_processes(chunk, check)
    share = supported_share([each.support for each in found.values()])
    whole = share >= LEAST_SUPPORTED or bool(share and plan.settings.ground)
    if most and most[0] < len(singles):  # The judge of an earlier release may have decided otherwise.
        whole = most[1] > most[0]
    checked = [len(found)] * 2
    if whole:
        rest = [index for index in range(len(singles)) if index not in found]
        with progress("Checking the training texts", len(rest) // plan.distributed.world_size):
            for chunk in deadline.chunks(rest[: most[1] - most[0] if most else None], 1):
                found |= plan.distributed.split_between_processes(chunk, check)
        checked[1] = len(found)
        if unchecked := [index for index in rest if index not in found]:
            warn(f"There was no time to check {len(unchecked)} of {len(singles)} texts, which are learned as they are.")
            found |= {index: Grounded(Support(singles[index].references[0])) for index in unchecked}
    else:
        found = {index: _unchecked(plan, example) for index, example in enumerate(singles)}
        warn(
            f"The inputs support only {share:.0%} of a sample of the texts, which is too little to learn from. So a "
            "sentence is kept if it adds a required fact, whatever else it says, and the model will still make "
            "things up. Add columns with what the texts say; `graftlm inspect` has examples."
        )
    for index, example in enumerate(singles):
        if left := found[index].applied_to(example):
            kept[index] = left
    train, valid = ([kept[index] for index in kept if (index < count) == side] for side in (True, False))
    if not train:
        raise GraftError("No training text states any of its inputs. Train with --set ground=false.")
    _report([found[index] for index in range(count)], count - len(train))
    preprocessor = plan.train.preprocessor
    grounded = TokenizedDataset.in_memory(preprocessor, train)
    held = preprocessor.examples(valid) or plan.valid
    tokens = int(plan.train.target_lengths.sum())
    return replace(plan, train=grounded, valid=held, grounded=whole, checked=checked, table_tokens=tokens)


def grounded_example(plan: Plan, example: Example, whole: bool) -> Example | None:
    """Returns an example's first text as `ground` leaves it. Without `whole`, too little of the table is supported."""
    return (check_example if whole else _unchecked)(plan, example).applied_to(example)


def estimate_seconds(plan: Plan, supported: float) -> tuple[float, float]:
    """Returns the time of checking one text, which it measures on a few, and that of grounding the table."""
    examples = [replace(each, references=each.references[:1]) for each in sample(plan.dataset.train, TIMED_TEXTS)]
    whole = supported >= LEAST_SUPPORTED or plan.settings.ground
    check_example(plan, examples[0])  # The first call loads the model.
    began = time.perf_counter()
    for example in examples:
        check_example(plan, example)
    each = (time.perf_counter() - began) / len(examples)
    texts = plan.samples + sum(len(item.targets) for item in plan.valid)
    return each, 0 if why_not_grounded(plan) else each * (texts if whole else TRIAL_TEXTS)


def _check_all(plan: Plan, examples: Sequence[Example], indices: Sequence[int]) -> dict[int, Grounded]:
    found = {}
    with progress("Checking the training texts", len(indices)) as advance:
        for index in indices:
            found[index] = check_example(plan, examples[index])
            advance()
    return found


def check_example(plan: Plan, example: Example) -> Grounded:
    """A sentence that is unsupported but not false stays if the text needs it for a fact, since it may be a flourish.

    The lexicon's phrases only ever keep a sentence or a cell, so they need to prove nothing.
    """
    support, evidence = support_of(plan, example), _evidence(plan, example)
    reader, dropped = Reader(plan.checker.lexicon, evidence.row), list(support.false)
    if not (sound := without(support.text, dropped)):
        return Grounded(support, dropped)

    def omissions(text: str) -> list[str | None]:
        return [finding.problem.column for finding in plan.checker.facts(text, evidence) if _is_clear(finding)]

    omitted, idle = omissions(sound), _idle(support, reader)
    if idle and (rest := without(support.text, dropped + idle)):
        dropped += idle if len(omissions(rest)) <= len(omitted) else []
    elif idle and 0 < len(reader.required) <= len(omitted):  # The whole text is about something else.
        dropped += idle
    # A cell with several facts stays, since some may be stated.
    columns, stated = [fact.column for fact in evidence.row.facts], {fact.column for fact in _stated(reader, sound)}
    omitted_cells = [
        name for name in example.inputs if name in omitted and name not in stated and columns.count(name) == 1
    ]
    return Grounded(support, sorted(dropped), omitted_cells)


def _unchecked(plan: Plan, example: Example) -> Grounded:
    """Takes every sentence for unsupported, without asking the judge."""
    support = Support(text := example.references[0], sentence_spans(text))
    reader = Reader(plan.checker.lexicon, _evidence(plan, example).row)
    return Grounded(support, _idle(support, reader) if reader.required else [])


def _stated(reader: Reader, text: str) -> set[Fact]:
    return {fact for mention in reader.mentions(words(text)) for fact in mention.facts}.intersection(reader.required)


def _idle(support: Support, reader: Reader) -> list[Span]:
    """Returns the unsupported sentences, other than false ones, that add no required fact to the rest of the text."""
    stated, idle = _stated(reader, without(support.text, support.unsupported)), []
    for span in (span for span in support.unsupported if span not in support.false):
        if new := _stated(reader, support.text[slice(*span)]) - stated:
            stated |= new
        else:
            idle.append(span)
    return idle


def _report(found: Sequence[Grounded], emptied: int) -> None:
    sentences = [each.support.text[slice(*span)] for each in found for span in each.sentences]
    if sentences:
        note(
            f"Left out {len(sentences)} sentence(s) that no input supports, which empties {emptied} of {len(found)} "
            f"texts, so that the model does not learn to make things up. The first: {shorten(sentences[0], 100)!r}"
        )
    if cells := sum(len(each.columns) for each in found):
        note(f"Left out {cells} cell(s) that their text does not state, so that the model does not learn to skip any.")
    if sentences or cells:
        note("--set ground=false trains on the table as it is.")
