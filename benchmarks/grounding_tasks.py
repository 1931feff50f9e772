"""What grounding leaves out of clean texts, and of texts with a planted sentence. Nothing is trained."""

import random
from dataclasses import replace
from statistics import fmean
from typing import Any

from corpora import Rows, e2e, in_columns, jsonl, sample
from fact_tasks import _values
from facts import adds, entities_stated, facts_stated
from harness import Run

from graftlm.facts.words import sentence_spans
from graftlm.training.dataset import read_dataset
from graftlm.training.plan import make_plan
from graftlm.training.prepare.grounding import check_example, without
from graftlm.training.settings import parse_settings

ROWS, CHECKED = 300, 200  # The lexicon is learned from the first number of rows, and the second is checked.
# No column of E2E is about any of these.
INVENTIONS = [
    "Parking is free.",
    "It is open until midnight on weekends.",
    "The chef trained in Lyon.",
    "It has a roof terrace with live jazz.",
    "Dogs are allowed inside.",
    "The building used to be a bank.",
    "They deliver to your home.",
    "It has won a regional award.",
    "Booking is required.",
    "There is a separate vegan menu.",
]


def measure(rows: Rows, target: str, inventions: list[str], count: int) -> dict[str, Any]:
    """Returns percentages. Each text is checked as it is, and again with one of `inventions` at its end."""
    settings, options = parse_settings({"target": target, "valid_share": 0})
    plan, rng = make_plan(read_dataset(rows, None, settings), settings, options), random.Random(0)
    singles = [replace(example, references=[text]) for example in plan.dataset.train for text in example.references]
    examples, caught = random.Random(0).sample(singles, min(count, len(singles))), []
    found = [check_example(plan, example)[target] for example in examples]
    for example in examples:
        planted = f"{(text := example.references[0])} {rng.choice(inventions)}"
        if (span := sentence_spans(planted)[-1])[0] > len(text):  # A text without a full stop would swallow it.
            caught.append(span in check_example(plan, replace(example, references=[planted]))[target].sentences)
    dropped = [each.text[slice(*span)] for each in found for span in each.sentences]
    return {
        "texts": len(examples),
        "emptied": 100 * fmean(not without(each.text, each.sentences) for each in found),
        "sentences_dropped": 100 * len(dropped) / sum(len(sentence_spans(each.text)) for each in found),
        "cells_dropped": 100 * sum(len(each.omitted) for each in found) / sum(len(each.inputs) for each in examples),
        "planted": len(caught),
        "planted_dropped": 100 * fmean(caught),
        "samples": dropped[:10],
    }


def grounding(run: Run) -> dict[str, Any]:
    """Clean texts are references that the word patterns find right. WebNLG's are planted with other rows' facts."""
    values, count = _values(run.data), run.limit or CHECKED
    places = [row for row in e2e(run.data, run.split) if facts_stated([row["mr"]], [row["ref"]]) == 100]
    places = [in_columns(row) for row in sample(places, 3 * ROWS) if not adds(row["mr"], row["ref"], values)][:ROWS]
    graphs = [row for row in jsonl(run.data, "webnlg", run.split) if row["references"]]
    right = sample([row for row in graphs if entities_stated([row["facts"]], row["references"][:1]) == 100], ROWS)
    triples = [{"facts": "\n".join(row["facts"]), "text": row["references"][0]} for row in right]
    singles = [row["references"][0] for row in jsonl(run.data, "webnlg", "train") if len(row["facts"]) == 1]
    foreign = [text for text in singles if len(sentence_spans(text)) == 1]
    return {"e2e": measure(places, "ref", INVENTIONS, count), "webnlg": measure(triples, "text", foreign, count)}
