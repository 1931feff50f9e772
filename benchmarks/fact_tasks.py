"""Tasks that ask whether texts state their facts, and whether the verdicts on them are right.

No judge here steered or chose a text: they are word patterns written for E2E, spelling for WebNLG, and people's counts.
"""

import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from calibration import coverage
from corpora import ATTRIBUTES, Rows, attributes, e2e, e2e_examples, in_columns, jsonl, sample, write_csv, write_jsonl
from facts import ALIKE, adds, entities_stated, facts_stated
from harness import Run, bleu, texts_of
from judged import to_check
from sklearn.metrics import roc_auc_score

import graftlm

REFERENCES = 200


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def _trained(run: Run, name: str, *arguments: Any, **settings: Any) -> tuple[graftlm.Generator, float]:
    """The work folder keeps the time of the training beside the model, which a later call uses again."""
    model, seconds = _timed(lambda: run.train(name, *arguments, **settings))
    if not (path := run.work / f"{name}{run.settings or ''}.seconds").exists():
        path.write_text(str(seconds))
    return model, float(path.read_text())


def _share(flags: Sequence[bool]) -> float | None:
    return 100 * fmean(flags) if flags else None


def _values(data: Path) -> dict[str, list[str]]:
    pairs = sorted({pair for row in e2e(data, "train") for pair in attributes(row["mr"]).items()})
    return {key: [value for other, value in pairs if other == key] for key, _ in pairs}


def e2e_facts(run: Run, seed: int) -> dict[str, Any]:
    """The seed chooses the 300 rows, and seeds the training. The work folder keeps the texts too."""
    table = write_csv([in_columns(row) for row in sample(e2e(run.data, "train"), 300, seed)], run.work / f"{seed}.csv")
    name = f"e2e-facts-{seed}"
    model, training = _trained(run, name, table, "ref", seed=seed)
    examples, values = run.scored(e2e_examples(run.data, run.split)), _values(run.data)
    rows = [in_columns(row | {"ref": ""}) for row in examples]
    if not (path := run.work / f"{name}{run.settings or ''}-{run.split}-{len(rows)}.json").exists():
        path.write_text(json.dumps(_timed(lambda: texts_of(model, rows))))
    (texts, writing), mrs = json.loads(path.read_text()), [row["mr"] for row in examples]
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
        "calibration": coverage([(row["score"], sound) for row, sound in zip(verdicts, good, strict=True)]),
        "faulty": good.count(False),
        "passed_of_faulty": _share([passes for sound, passes in zip(good, passed, strict=True) if not sound]),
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


def e2e_references(data: Path, split: str, count: int) -> Rows:
    """References that the word patterns find right. Each comes again with a cell changed, added or removed."""
    values, rng, rows = _values(data), random.Random(0), []
    right = (row for row in sample(e2e(data, split), 4 * count) if facts_stated([row["mr"]], [row["ref"]]) == 100)
    for index, row in enumerate([row for row in right if not adds(row["mr"], row["ref"], values)][:count]):
        cells, text, kind = attributes(row["mr"]), row["ref"], ("changed", "added", "removed")[index % 3]
        new = [(key, value) for key in values for value in values[key] if not facts_stated([f"{key}[{value}]"], [text])]
        options = {
            "changed": [(key, value) for key, value in new if key in cells and {value, cells[key]} not in ALIKE],
            "added": [(key, value) for key, value in new if key not in cells],
            "removed": [(key, "") for key in cells if key != "name" and cells[key] != "restaurant"],
        }[kind]
        rows.append({"source": cells, "text": text, "faithful": True, "kind": "right"})
        if options:
            key = rng.choice(sorted({key for key, _ in options}))
            changed = cells | {key: rng.choice([value for other, value in options if other == key])}
            source = {key: value for key, value in changed.items() if value}
            rows.append({"source": source, "text": text, "faithful": False, "kind": kind})
    return rows


def e2e_verdicts(run: Run) -> dict[str, Any]:
    """The check has no model. The patterns see only E2E's own values, so a "right" reference may still embellish."""
    rows, flagged = e2e_references(run.data, run.split, run.limit or REFERENCES), defaultdict(list)
    table = [dict.fromkeys(ATTRIBUTES, "") | row["source"] | {"text": row["text"]} for row in rows]
    for row, found in zip(rows, graftlm.check(table, "text"), strict=True):
        flagged[row["kind"]].append(found["verdict"] == "review")
    return {"kinds": {kind: {"texts": len(some), "review": _share(some)} for kind, some in flagged.items()}}


def visits(run: Run) -> dict[str, Any]:
    """Each note with a hallucination, and as many others. Nothing was fitted or chosen on notes."""
    notes = jsonl(run.data, "visits", "judged")
    invented = [row for row in notes if row["hallucination_rate"] > 0]
    rows = invented + sample([row for row in notes if not row["hallucination_rate"]], len(invented))
    found = graftlm.check([{key: row[key] for key in ("dialogue", "output")} for row in rows], "output")
    passed = [row["verdict"] == "pass" for row in found]
    return {
        "notes": len(rows),
        "auc": roc_auc_score([not row["hallucination_rate"] for row in rows], [row["score"] for row in found]),
        "passed_of_invented": _share(passed[: len(invented)]),
        "passed_of_others": _share(passed[len(invented) :]),
    }


def verdict_costs(run: Run) -> dict[str, Any]:
    """CPU seconds for a text. The long texts are an article's first sentences, each with one word changed."""
    places = [in_columns(row) for row in sample(e2e(run.data, run.split), 40)]
    news = to_check(sample(jsonl(run.data / "judged", "qags", run.split), 20))
    article = next(row["article"] for row in jsonl(run.data, "cnndm", run.split) if row["article"].count(". ") > 40)
    sentences = [f"{sentence.replace(' the ', ' one ', 1)}." for sentence in article.split(". ")]
    tables = {"short row": (places, "ref"), "summary": (news, "text")}
    tables |= {f"{n} sentences": ([{"source": article, "text": " ".join(sentences[:n])}], "text") for n in (4, 8, 16)}
    for rows, output in (tables["short row"], tables["summary"]):
        graftlm.check(rows[:1], output)  # This loads the judge.
    seconds = {name: _timed(partial(graftlm.check, *table))[1] / len(table[0]) for name, table in tables.items()}
    return {"cpu_seconds": seconds}
