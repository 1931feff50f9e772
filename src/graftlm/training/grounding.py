"""Keeps training from teaching invention, or omission.

A sentence that no input supports teaches a model to make such things up, so it is left out of its text. A cell that
its text does not state teaches the model to skip cells, so it is left out of its row.
"""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from graftlm.checking.entailment import load_entailment
from graftlm.core.messages import GraftError, note, progress, shorten, warn
from graftlm.core.views import sample
from graftlm.data.examples import Example
from graftlm.facts.lexicon import Reader
from graftlm.facts.rows import RowFacts, facts_in
from graftlm.facts.words import Span, sentence_spans, words
from graftlm.training.clock import NEVER, Deadline
from graftlm.training.plan import Plan
from graftlm.training.tokens import TokenizedDataset

FEWEST_TEXTS, MOST_TEXTS = 50, 5000  # By default, only a table within these is grounded, since checking is slow.
# If less than this share of a sample's characters is supported, there would be nothing left to learn the style from.
TRIAL_TEXTS, LEAST_SUPPORTED = 24, 0.2
TIMED_TEXTS = 8


@dataclass(frozen=True)
class Support:
    """What the inputs support of one text."""

    text: str
    unsupported: list[Span]

    @property
    def unsupported_length(self) -> int:
        return sum(end - start for start, end in self.unsupported)

    @cached_property
    def kept(self) -> str:
        """The supported sentences. Each keeps its line break and bullet, unless it is now the first."""
        if not self.unsupported:
            return self.text
        spans = sentence_spans(self.text)
        starts = [0, *(end for _, end in spans)]
        pieces = (
            self.text[start : span[1]]
            for start, span in zip(starts, spans, strict=False)
            if span not in self.unsupported
        )
        return "".join(pieces).strip()


def support_of(plan: Plan, example: Example) -> Support:
    """Checks the example's first text."""
    columns, text = plan.dataset.columns, example.references[0]
    cells, unread = columns.all_to_text(example.inputs), columns.without_text(example.inputs)
    return Support(text, plan.checker.unsupported_sentences(text, cells, unread))


def why_not_grounded(plan: Plan) -> str | None:
    settings, texts = plan.settings, plan.samples or len(plan.train.target_lengths)
    if settings.ground is False or not plan.method_spec.trains or not (settings.ground or settings.for_facts):
        return "that is turned off"
    if plan.spec.fields:
        return "only a lone target is checked"
    if not settings.ground and not plan.states_facts:
        return "they are open texts, which do not just state their columns"
    if not settings.ground and not FEWEST_TEXTS <= texts <= MOST_TEXTS:
        return f"the default is to check tables of {FEWEST_TEXTS} to {MOST_TEXTS:,} texts"
    if not settings.strip_html and plan.dataset.has_html:
        return "they hold HTML, which would lose tags; --strip-html removes it"
    return (
        None
        if load_entailment(bool(plan.checker.lexicon.english), plan.spec.judges)
        else "no entailment model is loaded"
    )


def ground(plan: Plan, deadline: Deadline = NEVER, most: Sequence[int] | None = None) -> Plan:
    """Returns a plan whose training and validation rows agree with their texts, as far as there is time to check.

    A run that resumes gives `most`, the `checked` of its first plan, and so gets the same rows.
    """
    if reason := why_not_grounded(plan):
        if plan.settings.ground or (plan.states_facts and plan.settings.ground is None):
            note(f"The texts are learned as they are, with any claims that no input supports: {reason}.")
        return plan
    examples = (*plan.dataset.train, *(item.example for item in plan.valid))
    singles = [replace(example, references=[text]) for example in examples for text in example.references]

    count, check, kept = len(plan.train.target_lengths), partial(_check_all, plan, singles), {}
    trial = random.Random(0).sample(range(count), min(count, TRIAL_TEXTS))
    found: dict[int, tuple[Support, list[str]]] = {}
    for chunk in deadline.chunks(trial[: most[0] if most else None], 4):
        found |= plan.distributed.split_between_processes(chunk, check)
    supports = [support for support, _ in found.values()]
    share = sum(len(support.kept) for support in supports) / sum(len(support.text) for support in supports)
    whole = share >= LEAST_SUPPORTED or bool(share and plan.settings.ground)
    checked = [len(found)] * 2
    if whole:
        rest = [index for index in range(len(singles)) if index not in found]
        with progress("Checking the training texts", len(rest) // plan.distributed.world_size):
            for chunk in deadline.chunks(rest[: most[1] - most[0] if most else None], 1):
                found |= plan.distributed.split_between_processes(chunk, check)
        checked[1] = len(found)
        if unchecked := [index for index in rest if index not in found]:
            warn(f"There was no time to check {len(unchecked)} of {len(singles)} texts, which are learned as they are.")
            found |= {index: (Support(singles[index].references[0], []), []) for index in unchecked}
    else:
        found = {index: (_on_topic(plan, example), []) for index, example in enumerate(singles)}
        warn(
            f"The inputs support only {share:.0%} of a sample of the texts, which is too little to learn from. So a "
            "sentence is kept if it states a required fact, whatever else it says, and the model will still make "
            "things up. Add columns with what the texts say; `graftlm inspect` has examples."
        )
    for index, example in enumerate(singles):
        if left := _what_is_left(example, *found[index]):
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
    return _what_is_left(example, *(_check(plan, example) if whole else (_on_topic(plan, example), [])))


def _what_is_left(example: Example, support: Support, omitted: Sequence[str]) -> Example | None:
    inputs = {name: cell for name, cell in example.inputs.items() if name not in omitted}
    return replace(example, inputs=inputs, references=[support.kept]) if support.kept and inputs else None


def estimate_seconds(plan: Plan, supported: float) -> tuple[float, float]:
    """Returns the time of checking one text, which it measures on a few, and that of grounding the table."""
    examples = [replace(each, references=each.references[:1]) for each in sample(plan.dataset.train, TIMED_TEXTS)]
    whole = supported >= LEAST_SUPPORTED or plan.settings.ground
    _check(plan, examples[0])  # The first call loads the model.
    began = time.perf_counter()
    for example in examples:
        _check(plan, example)
    each = (time.perf_counter() - began) / len(examples)
    texts = plan.samples + sum(len(item.targets) for item in plan.valid)
    return each, 0 if why_not_grounded(plan) else each * (texts if whole else TRIAL_TEXTS)


def _check_all(plan: Plan, examples: Sequence[Example], indices: Sequence[int]) -> dict[int, tuple[Support, list[str]]]:
    found = {}
    with progress("Checking the training texts", len(indices)) as advance:
        for index in indices:
            found[index] = _check(plan, examples[index])
            advance()
    return found


def _check(plan: Plan, example: Example) -> tuple[Support, list[str]]:
    """Also returns the columns that the kept text omits. A cell with several facts stays, since some may be stated."""
    support, cells = support_of(plan, example), plan.dataset.columns.all_to_text(example.inputs)
    unstated = plan.checker.unstated(support.kept, cells) if support.kept else set()
    return support, [name for name in cells if name in unstated and len(facts_in(name, cells[name]) or ()) == 1]


def _on_topic(plan: Plan, example: Example) -> Support:
    """Counts a sentence as unsupported only if it states none of the row's required facts."""
    reader = Reader(plan.checker.lexicon, RowFacts.of(plan.dataset.columns.all_to_text(example.inputs)))
    text = example.references[0]
    missing = {span: reader.count(words(text[slice(*span)]))[0] for span in sentence_spans(text)}
    return Support(text, [span for span, count in missing.items() if count == len(reader.required)])


def _report(found: Sequence[tuple[Support, list[str]]], emptied: int) -> None:
    sentences = [support.text[slice(*span)] for support, _ in found for span in support.unsupported]
    if sentences:
        note(
            f"Left out {len(sentences)} sentence(s) that no input supports, which empties {emptied} of {len(found)} "
            f"texts, so that the model does not learn to make things up. The first: {shorten(sentences[0], 100)!r}"
        )
    if cells := sum(len(omitted) for _, omitted in found):
        note(f"Left out {cells} cell(s) that their text does not state, so that the model does not learn to skip any.")
    if sentences or cells:
        note("--set ground=false trains on the table as it is.")
