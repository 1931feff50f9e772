"""Tasks with several targets, and with rules. Plain Python judges the rules here, and not graftlm's own checks."""

import re
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any
from unittest import mock

from corpora import Rows, attributes, e2e, e2e_examples, in_columns, jsonl, sample, unpack, write_csv
from facts import facts_stated
from harness import Run, bleu
from perception_tasks import ORDER_FIELDS

import graftlm
from graftlm.engine.engine import RunningBatch

BANNED, MAX_CHARS = ["located", "offers", "serves"], 160
RULES: dict[str, Any] = {"max_chars": MAX_CHARS, "require": "{name}", "ban": BANNED}
SCHEMA = {
    "type": "object",
    "properties": {"description_of_the_restaurant": {"type": "string"}, "is_family_friendly": {"type": "boolean"}},
    "required": ["description_of_the_restaurant", "is_family_friendly"],
    "additionalProperties": False,
}
SOURCE_TOKENS = 400


def order_fields(run: Run) -> dict[str, Any]:
    folder = unpack(run.data, "orders", run.work)

    def rows(split: str) -> Rows:
        found = jsonl(run.data, "orders", split)
        return [{"audio": folder / row["audio"], **{name: row[name] or None for name in ORDER_FIELDS}} for row in found]

    model = run.train("order-fields", train := rows("train"), ORDER_FIELDS)
    examples = run.scored(rows(run.split))
    results = model.generate([{"audio": row["audio"]} for row in examples])
    pairs = [(result.fields or {}, row) for result, row in zip(results, examples, strict=True)]
    wrong = [[[ours[name], row[name]] for name in ORDER_FIELDS if ours[name] != row[name]] for ours, row in pairs]
    known = {name: {row[name] for row in train} for name in ORDER_FIELDS}
    is_sure = [min((result.probabilities or {}).values()) >= 0.8 for result in results]
    return {
        "examples": len(pairs),
        "kinds": model.targets,
        "accuracy": 100 * fmean(not faults for faults in wrong),
        "valid": 100 * fmean(ours[name] in known[name] for ours, _ in pairs for name in ORDER_FIELDS),
        "sure": sum(is_sure),
        "sure_and_right": sum(sure and not faults for sure, faults in zip(is_sure, wrong, strict=True)),
        "wrong": list(filter(None, wrong)),
    }


def visit_fields(run: Run, targets: list[str]) -> dict[str, Any]:
    model = run.train(
        f"visit-{'-'.join(targets)}", jsonl(run.data, "visits", "train"), targets, input="dialogue", summary_rows=0
    )
    examples = run.scored(jsonl(run.data, "visits", run.split))
    results = model.generate(examples)
    written = [result.fields or {"note": result.text} for result in results]
    rows = [{"note": row["note"], "text": ours["note"]} for row, ours in zip(examples, written, strict=True)]
    report = graftlm.measure(rows, "note", "text", metric="rouge1")
    sections = [ours["section"] == row["section"] for row, ours in zip(examples, written, strict=True) if len(ours) > 1]
    scores = {key: report[key] for key in ("examples", "metrics", "intervals")}
    return scores | {"accuracy": 100 * fmean(sections) if sections else None, "samples": written[:8]}


def _e2e(run: Run) -> tuple[graftlm.Generator, Rows, Rows]:
    """The model is that of the task e2e-facts-0."""
    table = write_csv([in_columns(row) for row in sample(e2e(run.data, "train"), 300, 0)], run.work / "0.csv")
    examples = run.scored(e2e_examples(run.data, run.split))
    model = run.train("e2e-facts-0", table, "ref", seed=0, summary_rows=0)
    return model, examples, [in_columns(row | {"ref": ""}) for row in examples]


def _obeys(text: str, mr: str) -> bool:
    is_whole = bool(re.search(r"[.!?]\Z", text))
    return (
        is_whole
        and len(text) <= MAX_CHARS
        and attributes(mr)["name"] in text
        and not re.search("|".join(BANNED), text.lower())
    )


def e2e_rules(run: Run) -> dict[str, Any]:
    model, examples, rows = _e2e(run)
    results = model.generate(rows, **RULES)
    texts, mrs = [result.text for result in results], [row["mr"] for row in examples]
    return {
        "examples": len(texts),
        "obey": sum(map(_obeys, texts, mrs)),
        "flagged": sum(result.verdict == "review" for result in results),
        "facts": facts_stated(mrs, texts),
        "bleu": bleu(texts, [row["ref"] for row in examples]),
        "samples": texts[:: max(1, len(texts) // 30)],
    }


def _cost(write: Callable[[], list[graftlm.Result]]) -> dict[str, Any]:
    with mock.patch.object(RunningBatch, "step", autospec=True, side_effect=RunningBatch.step) as step:
        start, results = time.perf_counter(), write()
    seconds, tokens = time.perf_counter() - start, sum(len(result.tokens) for result in results)
    return {
        "seconds": seconds,
        "tokens": tokens,
        "passes": step.call_count,
        "texts": [result.text for result in results],
    }


def rule_costs(run: Run) -> dict[str, Any]:
    """Each search is timed without and with the rules, on the same rows."""
    model, examples, rows = _e2e(run)
    model.generate(rows[:2], **RULES)  # The first call with rules indexes the vocabulary.
    searches: dict[str, Any] = {"greedy": {"beams": 1}, "sampling": {"temperature": 0.7, "seed": 0}, "steered": {}}
    costs: dict[str, Any] = {}
    for name, settings in searches.items():
        for key, rules in (("without", {}), ("with", RULES)):
            cost = _cost(partial(model.generate, rows, **settings, **rules))
            cost["obey"] = sum(map(_obeys, cost.pop("texts"), (row["mr"] for row in examples)))
            costs.setdefault(name, {})[key] = cost
    alone = _cost(lambda: [model.generate(row, beams=1, schema=SCHEMA) for row in rows[:8]])
    return {"examples": len(rows), "searches": costs, "schema": alone}


def three_fields(run: Run) -> dict[str, Any]:
    """Only the time counts, so each model learns just the form of its targets, from a few short conversations."""
    visits = jsonl(run.data, "visits", "train")
    rows = [row | {"turns": row["dialogue"].count("\n") + 1, "note": row["note"].split(". ")[0]} for row in visits]
    train, targets = [row for row in rows if len(row["dialogue"]) < 250][:160], ["section:label", "turns", "note"]
    settings: Any = {"input": "dialogue", "steps": 20, "batch_size": 8, "valid_share": 0, "summary_rows": 0}
    together = run.train("three-fields", train, targets, **settings)
    apart = [run.train(f"three-{name}", train, name, **settings) for name in ("section", "turns", "note")]
    tokenizer = together._model.template.tokenizer
    long = [ids for row in visits if len(ids := tokenizer.encode(row["dialogue"])) >= SOURCE_TOKENS][: run.limit or 32]
    sources = [{"dialogue": tokenizer.decode(ids[:SOURCE_TOKENS])} for ids in long]
    costs = []
    for model in (together, *apart):
        model.generate(sources[0])
        costs.append(_cost(partial(model.generate, sources)) | {"texts": None, "decoding": model.decoding})
    return {"examples": len(sources), "together": costs[0], "apart": costs[1:]}
