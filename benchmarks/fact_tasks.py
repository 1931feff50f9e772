"""Tasks that ask whether texts state their facts, and whether the verdicts on them are right.

No judge here steered or chose a text: they are word patterns written for E2E, spelling for WebNLG, and people's counts.
"""

import csv
import lzma
import random
import re
import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from corpora import Rows, attributes, e2e, e2e_examples, in_columns, jsonl, sample, write_csv, write_jsonl
from facts import adds, entities_stated, facts_stated
from harness import Run, bleu
from sklearn.metrics import roc_auc_score

import graftlm

PERTURBED = 150  # The references of each data set that are checked against a changed row.
SLACK = 30  # A span names a value only if it is at most this many characters longer.


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def _trained(run: Run, name: str, *arguments: Any, **settings: Any) -> tuple[graftlm.Generator, float]:
    """The work folder keeps the time of the training beside the model, which a later call uses again."""
    model, seconds = _timed(lambda: run.train(name, *arguments, **settings))
    if not (path := run.work / f"{name}{run.settings or ''}.seconds").exists():
        path.write_text(str(seconds))
    return model, float(path.read_text())


def _loops(text: str) -> bool:
    """Whether five words come twice."""
    words = text.lower().split()
    runs = [tuple(words[start : start + 5]) for start in range(len(words) - 4)]
    return len(set(runs)) < len(runs)


def _share(flags: Sequence[bool]) -> float | None:
    return 100 * fmean(flags) if flags else None


def _values(run: Run) -> dict[str, list[str]]:
    pairs = sorted({pair for row in e2e(run.data, "train") for pair in attributes(row["mr"]).items()})
    return {key: [value for other, value in pairs if other == key] for key, _ in pairs}


def e2e_facts(run: Run, seed: int, **settings: Any) -> dict[str, Any]:
    """The seed chooses the 300 rows, and seeds the training."""
    table = write_csv([in_columns(row) for row in sample(e2e(run.data, "train"), 300, seed)], run.work / f"{seed}.csv")
    name = "-".join(["e2e-facts", str(seed), *settings])
    model, training = _trained(run, name, table, "ref", seed=seed, **settings)
    examples, values = run.scored(e2e_examples(run.data, run.split)), _values(run)
    rows = [in_columns(row | {"ref": ""}) for row in examples]
    results, writing = _timed(lambda: model.generate(rows))
    texts, mrs = [result.text for result in results], [row["mr"] for row in examples]
    written = [row | {"ref": text} for row, text in zip(rows, texts, strict=True)]
    verdicts, checking = _timed(lambda: graftlm.check(written, "ref", model=model))
    passed = [row["verdict"] == "pass" for row in verdicts]
    complete = [facts_stated([mr], [text]) == 100 for mr, text in zip(mrs, texts, strict=True)]
    good = [whole and not adds(mr, text, values) for whole, mr, text in zip(complete, mrs, texts, strict=True)]
    write_jsonl(
        [row | {"mr": mr, "good": sound} for row, mr, sound in zip(verdicts, mrs, good, strict=True)],
        run.work / f"{name}-{run.split}.jsonl",
    )
    return {
        "examples": len(examples),
        "bleu": bleu(texts, [row["ref"] for row in examples]),
        "facts_stated": facts_stated(mrs, texts),
        "complete": _share(complete),
        "good": _share(good),
        "passed": _share(passed),
        "good_of_passed": _share([sound for sound, passes in zip(good, passed, strict=True) if passes]),
        "passed_of_good": _share([passes for sound, passes in zip(good, passed, strict=True) if sound]),
        "cpu_seconds": {"training": training, "text": writing / len(rows), "check": checking / len(rows)},
        "samples": sample(list(zip(mrs, texts, passed, strict=True)), 40),
    }


def _triples(row: dict[str, Any]) -> dict[str, Any]:
    return {"facts": "\n".join(row["facts"])}


def webnlg(run: Run) -> dict[str, Any]:
    """A row has one text. The validation split has no unseen category, so its figure is an easier one."""
    rows = [_triples(row) | {"text": row["references"][0]} for row in sample(jsonl(run.data, "webnlg", "train"), 500)]
    model, training = _trained(run, "webnlg", write_csv(rows, run.work / "webnlg.csv"), "text")
    held = [row for row in jsonl(run.data, "webnlg", run.split) if run.split != "test" or not row["seen"]]
    examples = sample(held, run.limit or 200)
    results, writing = _timed(lambda: model.generate([_triples(row) for row in examples]))
    texts, facts = [result.text for result in results], [row["facts"] for row in examples]
    verdicts = graftlm.check(
        [_triples(row) | {"text": text} for row, text in zip(examples, texts, strict=True)], "text", model=model
    )
    passed = [row["verdict"] == "pass" for row in verdicts]
    return {
        "examples": len(examples),
        "bleu": bleu(texts, [row["references"] for row in examples]),
        "entities_stated": entities_stated(facts, texts),
        "entities_stated_by_references": entities_stated(facts, [row["references"][0] for row in examples]),
        "passed": _share(passed),
        "cpu_seconds": {"training": training, "text": writing / len(texts)},
        "samples": sample(list(zip(facts, texts, passed, strict=True)), 20),
    }


def _caught(rows: Rows, changes: Sequence[tuple[str, str | None, str]]) -> dict[str, Any]:
    """Each change is its kind, what a problem may name, and the value on which a problem's span may lie."""
    found: dict[str, list[tuple[bool, bool]]] = {}
    for row, (kind, name, value) in zip(graftlm.check(rows, "text"), changes, strict=True):
        places = [hit.span() for hit in re.finditer(rf"(?i)(?<!\w){re.escape(value)}(?!\w)", row["text"]) if value]
        spans = [problem["span"] for problem in row["problems"] if problem["span"]]
        spans = [(first, last) for first, last in spans if last - first <= len(value) + SLACK]
        named = any(first < end and start < last for first, last in spans for start, end in places) or any(
            name and (name == problem["column"] or repr(name) in problem["message"]) for problem in row["problems"]
        )
        found.setdefault(kind, []).append((row["verdict"] == "review", named))
    found["all"] = [pair for kind in found if kind != "unchanged" for pair in found[kind]]
    shares = {
        kind: {"texts": len(pairs), "review": _share([a for a, _ in pairs]), "named": _share([b for _, b in pairs])}
        for kind, pairs in found.items()
    }
    return {"cells": shares}


def perturbed_e2e(run: Run) -> dict[str, Any]:
    """References that the patterns find right are checked without a model. A removed value is one that they quote."""
    values, rng, rows, changes = _values(run), random.Random(0), [], []
    right = [row for row in e2e(run.data, run.split) if facts_stated([row["mr"]], [row["ref"]]) == 100]
    right = [row for row in right if not adds(row["mr"], row["ref"], values)]
    for index, row in enumerate(sample(right, 2 * PERTURBED)):
        cells, text, kind = attributes(row["mr"]), row["ref"], ("changed", "added", "removed", "unchanged")[index % 4]
        new = [(key, value) for key in values for value in values[key] if not facts_stated([f"{key}[{value}]"], [text])]
        options = {
            "changed": [pair for pair in new if pair[0] in cells],
            "added": [pair for pair in new if pair[0] not in cells],
            "removed": [(key, "") for key, value in cells.items() if value.lower() in text.lower()],
            "unchanged": [("name", cells["name"])],
        }[kind]
        options = [pair for pair in options if pair != ("familyFriendly", "")]  # "No" is also part of "not".
        if options and len(rows) < PERTURBED * 4 // 3:
            key = rng.choice(sorted({key for key, _ in options}))
            value = rng.choice([value for other, value in options if other == key])
            rows.append(dict.fromkeys(values, "") | cells | {key: value, "text": text})
            changes.append((kind, key, cells.get(key, "")))
    return _caught(rows, changes) | {"references_right": 100 * len(right) / len(e2e(run.data, run.split))}


def perturbed_webnlg(run: Run) -> dict[str, Any]:
    """All facts share one column, so a problem must name the new value, or lie on the old one."""
    examples, rng, rows, changes = jsonl(run.data, "webnlg", run.split), random.Random(0), [], []
    triples = [fact.replace("_", " ").replace('"', "").split(" | ") for row in examples for fact in row["facts"]]
    right = [row for row in examples if entities_stated([row["facts"]], row["references"][:1]) == 100]
    for index, row in enumerate(sample([row for row in right if len(row["facts"]) > 1], 2 * PERTURBED)):
        facts = [fact.replace("_", " ").replace('"', "").split(" | ") for fact in row["facts"]]
        text, kind = row["references"][0], ("changed", "added", "removed", "unchanged")[index % 4]
        alone = [fact for fact in facts if sum(fact[2] in " ".join(other) for other in facts) == 1 and fact[2] in text]
        if not alone or len(rows) == PERTURBED * 4 // 3:
            continue
        old, absent = rng.choice(alone), [fact for fact in triples if fact[2].lower() not in text.lower()]
        new = rng.choice((kind == "changed" and [fact for fact in absent if fact[1] == old[1]]) or absent)
        kept = facts if kind in ("added", "unchanged") else [fact for fact in facts if fact is not old]
        put = {"changed": [[*old[:2], new[2]]], "added": [[old[0], *new[1:]]]}.get(kind, [])
        rows.append({"facts": "\n".join(map(" | ".join, kept + put)), "text": text})
        changes.append((kind, new[2] if put else None, "" if kind == "added" else old[2]))
    return _caught(rows, changes) | {"references_right": 100 * len(right) / len(examples)}


def visits(run: Run) -> dict[str, Any]:
    """A note's score is the share of its characters on which a claim is flagged. The set has no validation split."""
    rows = jsonl(run.data, "visits", "judged")
    verdicts = graftlm.check([{key: row[key] for key in ("dialogue", "output")} for row in rows], "output")
    claims = [[p for p in row["problems"] if p["kind"] in ("unsupported", "contradicted")] for row in verdicts]
    spans = [{place for p in found if p["span"] for place in range(*p["span"])} for found in claims]
    invented = [row["hallucination_rate"] > 0 for row in rows]
    flagged = [row["verdict"] == "review" for row in verdicts]
    return {
        "notes": len(rows),
        "auc": roc_auc_score(invented, [len(span) / len(row["output"]) for span, row in zip(spans, rows, strict=True)]),
        "auc_by_count": roc_auc_score(invented, list(map(len, claims))),
        "auc_by_verdict": roc_auc_score(invented, flagged),
        "review_of_invented": _share([flag for flag, bad in zip(flagged, invented, strict=True) if bad]),
        "review_of_others": _share([flag for flag, bad in zip(flagged, invented, strict=True) if not bad]),
    }


def products(run: Run) -> dict[str, Any]:
    """Twenty products are held out for each split. The texts are kept whole, to be read."""
    with lzma.open(run.data / "products" / "export.csv.xz", "rt", encoding="utf-8", newline="") as file:
        whole = [row for row in csv.DictReader(file) if row["product_type"] == "configurable"]
    names = ("name", "categories", "additional_attributes", "description")
    rows = sample([{name: row[name] for name in names} for row in whole], len(whole))
    held, train = (rows[:20], rows[20:]) if run.split == "test" else (rows[20:40], rows[40:])
    model = run.train(f"products-{run.split}", write_csv(train, run.work / "p.csv"), "description", strip_html=True)
    results = model.generate([row | {"description": ""} for row in held], check=True)
    kinds = [sorted({problem.kind for problem in result.problems}) for result in results]
    return {
        "passed": sum(not found for found in kinds),
        "loops": sum(_loops(result.text) for result in results),
        "samples": [[*list(row.values())[:3], r.text, k] for row, r, k in zip(held, results, kinds, strict=True)],
    }
