"""Which columns a table's texts state, and how much of the texts the columns support."""

import random
from collections.abc import Sequence
from typing import Any

from graftlm.core.messages import progress, shorten
from graftlm.core.views import sample
from graftlm.facts.words import sentence_spans
from graftlm.model.preprocessor import TokenizedExample
from graftlm.tables.examples import Example
from graftlm.training.inspect.gaps import columns_to_add
from graftlm.training.inspect.route import format_route
from graftlm.training.plan import Plan
from graftlm.training.prepare.grounding import (
    MOST_TEXTS,
    TRIAL_TEXTS,
    Grounded,
    GroundedTexts,
    check_claims,
    grounded_example,
    has_judge,
    supported_share,
    why_not_grounded,
)
from graftlm.training.printing import first_row, format_styles
from graftlm.training.routes.likely import SUPPORTED
from graftlm.training.routes.texts import Checked
from graftlm.training.routes.texts import supported_share as kept_share

CHECKED_TEXTS, CHECKED_CHARACTERS = 40, 8000  # The sample ends at the first of the two.
SHOWN_SENTENCES = 5
ENOUGH = 0.8  # The share of the text that has support in a table that works as it is.


def facts_report(plan: Plan, own: Sequence[Checked]) -> dict[str, Any]:
    """`own` are the texts that were checked to choose a route. If there are any, no others are checked."""
    lexicon = plan.spec.main_lexicon
    report = {"stated": lexicon.stated, "must_state": lexicon.must_state, "why_not_grounded": why_not_grounded(plan)}
    report["style_labels"] = list(lexicon.styles)
    if len(plan.spec.lexicons) > 1:
        report["target"] = next(iter(plan.spec.lexicons))
    has_text = any(encoder.has_text_form for _, encoder in plan.dataset.columns)
    # Training does not check the texts of a large table unless it is asked to, so nothing would follow from a sample.
    is_wanted = (plan.samples <= MOST_TEXTS or plan.settings.ground) and plan.spec.lexicons
    is_worth = has_text and is_wanted and plan.dataset.train and not plan.dataset.few_inputs
    return report | {"unsupported": _unsupported(plan, own) if own or (is_worth and has_judge(plan)) else None}


def _unsupported(plan: Plan, own: Sequence[Checked]) -> dict[str, Any]:
    found = [(each.example, {plan.spec.target: _as_grounded(each)}) for each in own] or _check_sample(plan)
    texts = [(example.place, item) for example, items in found for item in items.values()]
    firsts = [(place, item.text[slice(*item.unsupported[0])]) for place, item in texts if item.unsupported]
    return {
        "texts": len(found),
        "share": round(1 - (kept_share(own) if own else supported_share([item for _, item in texts])), 3),
        "unread": [spec.name for spec, encoder in plan.dataset.columns if not encoder.has_text_form],
        "examples": [{"place": place, "sentence": sentence} for place, sentence in firsts[:SHOWN_SENTENCES]],
        "columns_to_add": [] if plan.spec.task == "open" else columns_to_add(plan, found),
    }


def _as_grounded(each: Checked) -> Grounded:
    text = each.written
    return Grounded(text, [span for span in sentence_spans(text) if text[slice(*span)] not in each.text])


def _check_sample(plan: Plan) -> list[tuple[Example, GroundedTexts]]:
    examples, found, length = list(sample(plan.dataset.train)), [], 0
    examples = random.Random(0).sample(examples, min(len(examples), CHECKED_TEXTS))
    with progress("Checking a sample of the texts", len(examples)) as advance:
        for example in (example for example in examples if length < CHECKED_CHARACTERS):
            found.append((example, check_claims(plan, example)))
            length += len(example.references[0])
            advance()
    return found


def first_taught(plan: Plan, unsupported: dict[str, Any] | None) -> TokenizedExample:
    """Grounds and transcribes only the example that is shown. `unsupported` is what a sample says of all texts."""
    if plan.spec.tune == "none" or not plan.dataset.train:
        return first_row(plan)
    example = plan.dataset.train[0]
    if not why_not_grounded(plan):
        supported = 1 - unsupported["share"] if unsupported else 1
        grounded = (grounded_example(plan, each, supported) for each in plan.dataset.train[:TRIAL_TEXTS])
        example = next(filter(None, grounded), example)
    plan.dataset.columns.prepare_text([example.inputs])
    return plan.train.preprocessor.example(example)


def outlook(report: dict[str, Any]) -> str:
    """Says in one sentence whether the table can work."""
    if not report["usable_rows"]:
        if report["training"]:
            return "The table can work: it has no texts, so the model will write from your prompt alone."
        return "The table has no usable texts yet: add some, or say what to write with --prompt."
    if report["training"] and report["training"]["task"] == "open":
        return "The table can work: its task is open, so its texts need no support from their rows."
    if not (found := (report["facts"] or {}).get("unsupported")) or (found["unread"] and found["share"] < 1 - ENOUGH):
        return "Whether the rows support all that their texts say was not checked."
    if (supported := 1 - found["share"]) >= ENOUGH and not found["columns_to_add"]:
        return "The table can work: its rows support nearly all that its texts say."
    if supported >= SUPPORTED:
        return (
            f"The table can work in part: the judge finds no support in the rows for {1 - supported:.0%} of its text."
        )
    if report["training"]["tune"] == "none" or report["route"]["teacher"]:
        return (
            "The table can work, but not for texts like yours, which say far more than their rows. Expect plainer ones."
        )
    return "The table cannot work this way: its texts say far more than their rows, so a tuned LM will make things up."


def format_advice(report: dict[str, Any]) -> list[str]:
    topics = ((report["facts"] or {}).get("unsupported") or {}).get("columns_to_add")
    lines = ["The texts keep stating what no column has. Add a column for each that matters:"] if topics else []
    for each in topics or ():
        lines.append(f"  {each['topic']}, in {each['share']:.0%} of the texts: {', '.join(map(repr, each['phrases']))}")
    return [report["outlook"], *(format_route(report["route"], report["training"]) if report["route"] else ()), *lines]


def format_facts(facts: dict[str, Any], is_tuned: bool) -> list[str]:
    lines = [f"The longest target is {facts['target']!r}, and these are its facts."] if "target" in facts else []
    for field, share in facts["stated"].items():
        required = ", so a text must state it" if field in facts["must_state"] else ""
        lines.append(f"{field}: stated in {share:.0%} of its texts{required}")
    lines += format_styles(facts["style_labels"])
    if found := facts["unsupported"]:
        lines += _format_support(found)
    if not is_tuned:
        return lines
    if reason := facts["why_not_grounded"]:
        return [*lines, f"Training learns the texts as they are: {reason}."]
    return [*lines, "Training leaves out the sentences that are false or only invent, unless you --set ground=false."]


def _format_support(found: dict[str, Any]) -> list[str]:
    supported, start = 1 - found["share"], f"In a sample of {found['texts']} texts, the columns"
    if unread := " or ".join(map(repr, found["unread"])):
        line = f"{start} contradict {found['share']:.0%} of the text. What only {unread} could support is not checked."
    else:
        line = f"{start} support {'about ' if 0 < supported < 1 else ''}{supported:.0%} of the text."
    lines = [f"{line} These sentences have no support:" if found["examples"] else line]
    return lines + [f"  {item['place']}: {shorten(item['sentence'], 120)}" for item in found["examples"]]
