"""Tasks with several targets, and with rules. Plain Python judges the rules here, and not graftlm's own checks."""

import re
from statistics import fmean
from typing import Any

from corpora import Rows, attributes, e2e, e2e_examples, in_columns, jsonl, sample, unpack, write_csv
from facts import facts_stated
from harness import Run, bleu

import graftlm

ORDER_FIELDS = ("coffeeDrink", "size", "roast", "numberOfShots", "milkAmount", "sugarAmount")
BANNED, MAX_CHARS = ["located", "offers", "serves"], 160
RULES: dict[str, Any] = {"max_chars": MAX_CHARS, "require": "{name}", "ban": BANNED}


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
