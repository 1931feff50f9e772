"""Which columns a table's texts state, and how much of the texts no column supports."""

import random
from typing import Any

from graftlm.checking.entailment import load_entailment
from graftlm.core.messages import progress, shorten
from graftlm.core.views import sample
from graftlm.training.grounding import MOST_TEXTS, support_of, why_not_grounded
from graftlm.training.plan import Plan

CHECKED_TEXTS, CHECKED_CHARACTERS = 40, 8000  # The sample ends at the first of the two.
SHOWN_SENTENCES = 5


def facts_report(plan: Plan) -> dict[str, Any]:
    lexicon = plan.checker.lexicon
    report = {"stated": lexicon.stated, "must_state": lexicon.must_state, "why_not_grounded": why_not_grounded(plan)}
    has_text = any(encoder.has_text_form for _, encoder in plan.dataset.columns)
    # Training does not check the texts of a large table unless it is asked to, so nothing would follow from a sample.
    is_wanted = (plan.samples <= MOST_TEXTS or plan.settings.ground) and not plan.spec.fields
    is_worth = has_text and is_wanted and not plan.dataset.few_inputs
    can_check = is_worth and load_entailment(bool(lexicon.english), plan.spec.judges)
    return report | {"unsupported": _unsupported(plan) if can_check else None}


def _unsupported(plan: Plan) -> dict[str, Any]:
    examples, found, length = list(sample(plan.dataset.train)), {}, 0
    examples = random.Random(0).sample(examples, min(len(examples), CHECKED_TEXTS))
    with progress("Checking a sample of the texts", len(examples)) as advance:
        for example in (example for example in examples if length < CHECKED_CHARACTERS):
            found[example.place] = support_of(plan, example)
            length += len(example.references[0])
            advance()
    firsts = [(place, item.text[slice(*item.unsupported[0])]) for place, item in found.items() if item.unsupported]
    return {
        "texts": len(found),
        "share": round(sum(item.unsupported_length for item in found.values()) / length, 3),
        "examples": [{"place": place, "sentence": sentence} for place, sentence in firsts[:SHOWN_SENTENCES]],
    }


def format_facts(facts: dict[str, Any]) -> list[str]:
    lines = [
        f"{field}: stated in {share:.0%} of its texts" + ", so a text must state it" * (field in facts["must_state"])
        for field, share in facts["stated"].items()
    ]
    if found := facts["unsupported"]:
        lines.append(f"In a sample of {found['texts']} texts, no column supports {found['share']:.0%} of the text.")
        lines += [f"  {item['place']}: {shorten(item['sentence'], 120)}" for item in found["examples"]]
    if reason := facts["why_not_grounded"]:
        return [*lines, f"Training learns the texts as they are: {reason}."]
    return [*lines, "Training leaves out the sentences that no column supports, unless you --set ground=false."]
