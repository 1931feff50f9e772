"""Chooses what an LM is shown before each row: a few of the table's rows, with texts that are true to them.

An LM copies its examples' manner, and invention is a manner. So where the table has no true texts, the LM drafts
some, and those that the judge accepts become its examples.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean, median
from typing import Any

import regex

from graftlm.config.settings import Decoding, Running
from graftlm.core.cells import Inputs
from graftlm.core.messages import note, quiet
from graftlm.core.result import Result
from graftlm.core.views import sample
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.engine.score import score_texts
from graftlm.facts.rows import Fact
from graftlm.facts.words import name_in_words, states
from graftlm.lm.tokenizer import Demonstration, Template
from graftlm.tables.examples import Example
from graftlm.training.clock import Deadline
from graftlm.training.plan import Plan, build
from graftlm.training.plan.request import EVERY
from graftlm.training.routes.primers import FILLERS, PRIMERS
from graftlm.training.routes.ranking import ranked
from graftlm.training.routes.texts import (
    Checked,
    can_judge,
    candidates,
    checked,
    content_stems,
    kind_of,
    opening,
    row_of,
    survey,
)
from graftlm.verdict.checker import THRESHOLD
from graftlm.verdict.fluency import without_sections
from graftlm.verdict.wording import record_in

Begun = dict[str, Any]  # Parts of a Spec, as `make_plan` takes them.
USUAL_EXAMPLES, MOST_EXAMPLES = 4, 8  # More than usual are shown only to cover the values of a style label.
EXAMPLE_CHARACTERS, CHARACTERS_A_TOKEN = 5000, 3  # Unless their number is given. They take half the context at most.
MOSTLY_KEPT = 0.6  # One of the table's texts can be an example if trimming leaves its start and this share of it.
ENOUGH_TRUE = 0.2  # With a smaller share of such texts, those are unlike the table's others.
DRAFTS, DRAFT_TOKENS = 18, 160
UNSTATED = 0.05  # A draft is not shown a column whose facts the table's texts state more rarely than this.
WORN_SHARE = 0.25
LEAST_CHANCE = -9.0  # The mean log-probability of an opening that is worth a turn.
OPENINGS, FEWEST_OPENINGS, ONE_OPENING = 9, 3, 0.6  # Texts of which this share start alike are meant to.
KEPT_OPENINGS = 8  # Those of the best drafts.
OF_A_SUMMARY = ["The", "This"]  # For a table whose texts, if it has any, share no opening.
COUNTED_OPENINGS = 200
_QUOTED = regex.compile(r'["“][^"”]*["”]\W?')  # From such an example, an LM learns to repeat its row.


def prompting(plan: Plan, replan: Callable[[Begun], Plan], deadline: Deadline, own: list[Checked] | None) -> Begun:
    """Returns the examples and the decoding that suit them. `own` is the table's `survey`, if that was made."""
    is_untuned, wanted = plan.spec.tune == "none", plan.settings.examples
    decoding: dict[str, Any] = {"trim": True} if is_untuned and can_judge(plan) else {}
    frame = plan.spec.frame
    has_no_turns = frame.chat and not frame.around_answer and wanted is None
    if wanted == 0 or has_no_turns or not plan.dataset.columns.have_text_form:
        return {"decoding": decoding}
    # The few that would fit are unlike the others, and from a lone example an LM copies facts.
    if (
        not wanted
        and median(len(row_of(plan.dataset, each)) for each in sample(plan.dataset.rows)) > EXAMPLE_CHARACTERS
    ):
        note("The rows are too long to be shown as examples.")
        return {"decoding": decoding | ({"openings": _usual_openings(plan)} if is_untuned else {})}
    own = survey(plan, deadline.share(0.3)) if own is None else own
    chosen = true_examples(plan, own)
    if chosen:
        note(f"The LM is shown {len(chosen)} of the table's rows as examples, which the model stores.")
        if is_untuned and plan.spec.task == "facts" and _start_differently(plan):
            decoding["openings"] = _own_openings(replan, own, chosen)
    elif decoding and frame.chat:
        reason = "Too few of the table's texts are true to their rows" if own else "The table has no texts"
        note(f"{reason}, so the LM drafts its own examples.")
        drafts, variety = _drafts(plan, replan, deadline.share(0.5), own)
        chosen, decoding = [_complete(plan, each) for each in _varied(plan, drafts)], decoding | variety
        note(f"{len(chosen)} draft(s) pass, and become its examples. The model stores them with their rows.")
    return _shown(chosen) | {"decoding": decoding}


def primed(plan: Plan) -> Begun:
    """Like `prompting`, but at once: the LM gets the examples with which it would draft the table's own."""
    spec, is_english = plan.spec, plan.spec.main_lexicon.english is not False
    # A long prompt stands before the first example, which would then show the LM how to ignore it.
    takes_primers = spec.frame.around_answer and not spec.frame.prompt and plan.dataset.columns.have_text_form
    primers = PRIMERS.get(spec.task, []) if takes_primers and is_english and not spec.has_long_rows else []
    worn = _worn([]) if is_english and spec.task == "facts" else []
    decoding = {"trim": can_judge(plan), "worn": [word for word in worn if not states(spec.frame.users_words, word)]}
    return fitting(plan, {"frame": {"examples": [each.model_dump() for each in primers]}, "decoding": decoding})


def fitting(plan: Plan, begun: Begun) -> Begun:
    """Drops the first examples, which count least, until half of the LM's context is left for a row and its text."""
    frame, preprocessor = begun.get("frame", {}), plan.train.preprocessor
    template = Template(preprocessor.template.tokenizer, plan.spec.frame.replace(**frame))
    if not frame.get("examples") or template.overhead <= preprocessor.context // 2:
        return begun
    return fitting(plan, begun | {"frame": frame | {"examples": frame["examples"][1:]}})


def _shown(chosen: Sequence[Checked]) -> Begun:
    return {"frame": {"examples": [Demonstration(row=each.row, text=each.text).model_dump() for each in chosen]}}


def true_examples(plan: Plan, own: Sequence[Checked]) -> list[Checked]:
    """A user who wrote only a few texts, or asked for examples, wants those that can be used."""
    usable = [each for each in own if each.has_start and each.kept >= MOSTLY_KEPT and not _QUOTED.fullmatch(each.text)]
    usable = [each for each in usable if not without_sections(each.text, plan.spec.main_lexicon)]
    if len(usable) < ENOUGH_TRUE * len(own) and not plan.dataset.has_few_texts and not plan.settings.examples:
        return []
    return _varied(plan, sorted(usable, key=lambda each: (each.kept, _quoted(each)), reverse=True))


def _varied(plan: Plan, best_first: Sequence[Checked]) -> list[Checked]:
    """Takes the best texts of as many kinds, and with as many openings, as there is room for."""
    kinds, rest, chosen = {kind_of(plan, each.example) for each in best_first}, list(best_first), list[Checked]()
    count = plan.settings.examples or min(max(USUAL_EXAMPLES, len(kinds)), MOST_EXAMPLES)
    room = CHARACTERS_A_TOKEN * plan.train.preprocessor.context // 2
    room = room if plan.settings.examples else min(room, EXAMPLE_CHARACTERS)

    def size(each: Checked) -> int:
        return len(each.row) + len(plan.spec.frame.request) + len(each.text)

    def likeness(each: Checked) -> tuple[int, int]:
        same_kind = sum(kind_of(plan, each.example) == kind_of(plan, other.example) for other in chosen)
        return same_kind, sum(bool(each.opening) and each.opening == other.opening for other in chosen)

    while len(chosen) < count and (rest := [each for each in rest if size(each) <= room]):
        chosen.append(best := min(rest, key=likeness))
        rest, room = [each for each in rest if each.row != best.row or plan.dataset.few_inputs], room - size(best)
        rest = [each for each in rest if each is not best]
    return chosen[::-1]  # The last example counts most.


def _complete(plan: Plan, draft: Checked) -> Checked:
    """Leaves out of its row the cells that a draft should state and does not, lest the LM learn to skip them."""
    row, target = draft.example.inputs, plan.spec.target
    checker, evidence = plan.assessor.checkers[target], plan.assessor.evidence(row, target)
    findings = checker.facts(draft.text, evidence, may_disagree=False)
    missed = Counter(each.problem.column for each in findings if each.score < THRESHOLD)
    facts = Counter(fact.column for fact in evidence.row.facts)
    stated = {name: cell for name, cell in row.items() if not 0 < facts[name] == missed[name]}
    return replace(draft, row=row_of(plan.dataset, replace(draft.example, inputs=stated or row)))


def _quoted(each: Checked) -> int:
    return len(content_stems(each.text) & content_stems(each.row))


def _drafts(
    plan: Plan, replan: Callable[[Begun], Plan], deadline: Deadline, own: Sequence[Checked]
) -> tuple[list[Checked], dict[str, Any]]:
    """Returns the usable drafts, the best first, and the settings that keep the LM from repeating itself."""
    frame, is_english = plan.spec.frame, plan.spec.main_lexicon.english is not False
    primers = [each.model_dump() for each in PRIMERS.get(plan.spec.task, [])] if is_english else []
    with quiet(warnings_too=True):
        runtime = Runtime.of(build(replan({"frame": {"examples": primers, "request": "", "prompt": ""}})), Running())
    request = "\n".join(filter(None, (frame.prompt, frame.request)))

    def write(rows: Sequence[Inputs], decoding: Decoding, first: int = 1) -> list[Result]:
        shown = [runtime.model.preprocessor.tokenize_row(_telling(plan, row), prompt=request) for row in rows]
        return generate(runtime, shown, decoding, range(first, first + len(rows)))

    unasked = [replace(each, references=[]) for each in plan.dataset.rows[: 100 * DRAFTS]]
    rows = _middling(plan, candidates(plan, unasked))
    longest = max((len(each.written) // CHARACTERS_A_TOKEN for each in own), default=0)
    decoding = Decoding(max_new_tokens=min(max(DRAFT_TOKENS, longest), plan.spec.decoding.max_new_tokens))
    if plan.spec.task == "facts":
        decoding = decoding.replace(worn=_worn(own) if is_english else [])
        if _start_differently(plan):
            starts = write([each.inputs for each in rows[:4]], Decoding(n=3 * OPENINGS, max_new_tokens=1))
            decoding = decoding.replace(openings=_common_openings(starts))
    drafts = list[Checked]()
    for chunk in deadline.chunks(rows[:DRAFTS], 2):
        parts = [_parts(plan, each.inputs) for each in chunk]
        results = iter(write([part for some in parts for part in some], decoding, len(drafts) + 1))
        drafts += [_joined(plan, row, list(islice(results, len(some)))) for row, some in zip(chunk, parts, strict=True)]
    whole = [each for each in drafts if each.has_start]
    usable = whole if len(whole) > 1 else [each for each in drafts if each.text]
    # Without its row, the LM finds a clumsy text unlikely.
    blank = runtime.model.preprocessor.tokenize_row({}, prompt=request)
    usable = ranked(usable, score_texts(runtime, [blank], [[each.text for each in usable]]), EVERY in request)
    firsts = dict.fromkeys(each.opening for each in usable if each.has_start)
    proven = [word for word in firsts if word.isalpha() and word.startswith(tuple(decoding.openings))][:KEPT_OPENINGS]
    decoding = decoding.replace(openings=proven) if len(proven) >= FEWEST_OPENINGS else decoding
    return usable, decoding.model_dump(include={"openings", "worn"})


def _parts(plan: Plan, row: Inputs) -> list[Inputs]:
    """Gives each list of records a draft of its own, in which an LM cannot mix it up with the others or skip it."""
    lists = {name: record_in(cell) for name, cell in plan.dataset.columns.to_text(row).items()}
    later = [name for name, items in lists.items() if isinstance(items, list) and items and isinstance(items[0], dict)]
    first = {name: cell for name, cell in row.items() if name not in later[1:]}
    return [first, *({name: row[name]} for name in later[1:])]


def _joined(plan: Plan, example: Example, parts: Sequence[Result]) -> Checked:
    """A later part loses what repeats an earlier one."""
    found = [checked(plan, example, each.text, each.finish_reason == "length") for each in parts]
    text = " ".join(each.text for each in found if each.text)
    text = checked(plan, example, text).text if len(found) > 1 else text
    return replace(found[0], written=" ".join(each.written for each in found), text=text)


def _middling(plan: Plan, rows: Sequence[Example]) -> list[Example]:
    """Puts the longer half last. An LM is surest on short rows, and they leave room for more examples."""
    sizes = [len(row_of(plan.dataset, each)) for each in rows]
    usual = sorted(sizes)[len(sizes) // 2]
    return [each for _, each in sorted(zip(sizes, rows, strict=True), key=lambda pair: pair[0] > usual)]


def _telling(plan: Plan, row: Inputs) -> Inputs:
    """Leaves out the cells that a text should pass over. Its example gets them back, and so teaches that.

    They are those that the table's texts never state, and a "no", which an LM often takes for a yes.
    """
    lexicon, cells = plan.spec.main_lexicon, plan.dataset.columns.to_text(row)

    def is_telling(name: str) -> bool:
        fact, is_asked = Fact(name, cells.get(name, "")), states(plan.spec.frame.users_words, name_in_words(name))
        if is_asked or lexicon.requires(fact) or name in lexicon.styles:
            return True
        return fact.truth is not False and (plan.dataset.has_few_texts or lexicon.stated.get(name, 1) >= UNSTATED)

    return {name: cell for name, cell in row.items() if is_telling(name)} or dict(row)


def _start_differently(plan: Plan) -> bool:
    """Whether openings should take turns. Not where a label sets a text's kind, or a statement would get a "Do"."""
    if plan.spec.main_lexicon.styles:
        return False
    own = sample(plan.dataset.train, COUNTED_OPENINGS)
    openings = Counter(opening(row_of(plan.dataset, each), each.references[0]) for each in own)
    return len(own) < FEWEST_OPENINGS or max(openings.values()) < ONE_OPENING * len(own)


def _usual_openings(plan: Plan) -> list[str]:
    """Without examples, an LM may go on with a dialogue. After the first word of one of the table's texts, it won't.

    A heading comes with the end of its line, from which the LM takes the layout of all its sections.
    """
    own, firsts = sample(plan.dataset.train, COUNTED_OPENINGS), Counter[str]()
    for each in own:
        if (line := each.references[0].partition("\n")[0].strip()) in plan.spec.main_lexicon.outline:
            firsts[f"{line}\n"] += 1
        elif (word := opening(row_of(plan.dataset, each), each.references[0])).isalpha():
            firsts[word] += 1
    usual = [first for first, count in firsts.most_common() if count >= max(2, WORN_SHARE * len(own))]
    return usual or (OF_A_SUMMARY if plan.spec.decoding.map_reduce and plan.spec.main_lexicon.english else [])


def _own_openings(replan: Callable[[Begun], Plan], own: Sequence[Checked], chosen: Sequence[Checked]) -> list[str]:
    """Returns those openings of the table's true texts that suit other rows. An LM would take one for all of them."""
    firsts = sorted({each.opening for each in own if each.has_start and each.opening.isalpha()})
    if len(firsts) < FEWEST_OPENINGS:
        return []
    with quiet(warnings_too=True):
        plan = replan(_shown(chosen))
        runtime, rows = Runtime.of(build(plan), Running()), [each.inputs for each in sample(plan.dataset.rows, 4)]
        scores = score_texts(runtime, rows, [firsts] * len(rows))
    chances = [sum(each.token_logprobs[:-1]) for each in scores]  # The last token ends the text.
    return _likely({word: fmean(chances[at :: len(firsts)]) for at, word in enumerate(firsts)})


def _common_openings(firsts: Sequence[Result]) -> list[str]:
    """Returns the words with which the LM might start any row's text."""
    chances = [{each.text: each.logprob for each in result.candidates} for result in firsts]
    common = [word for word in chances[0] if word[1:].isalpha() and word.istitle() and all(word in c for c in chances)]
    return _likely({word: fmean(each[word] for each in chances) for word in common})


def _likely(means: dict[str, float]) -> list[str]:
    likely = [word for word in sorted(means, key=lambda word: -means[word]) if means[word] >= LEAST_CHANCE]
    return likely[:OPENINGS] if len(likely) >= FEWEST_OPENINGS else []


def _worn(own: Sequence[Checked]) -> list[str]:
    """A filler that the table's own texts often have is part of their voice."""
    usual = Counter(word for each in own for word in each.new_words)
    return [word for word in FILLERS.split() if usual[word] <= WORN_SHARE * len(own)]
