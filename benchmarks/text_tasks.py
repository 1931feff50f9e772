"""Tasks whose inputs are text and labels."""

import random
from functools import partial
from typing import Any

from corpora import Rows, balanced, e2e, e2e_examples, in_columns, reviews, sample, write_csv
from facts import facts_stated
from few_shot import PEER, prompted
from harness import DISTILGPT2, GPT2, Run, bleu, texts_of

from graftlm.research.lambada import run_lambada

PLAIN = {"lm": DISTILGPT2, "for_facts": False, "lean": False}
REVIEW_SAMPLING = {"temperature": 0.7, "max_new_tokens": 64}
NEW_NAMES = {
    "validation": "The Copper Kettle, Marlowe's, Saffron House, The Drunken Duck, Osteria Lupo, Juniper, "
    "The Salt Cellar, Kintaro, Harbour Lights, Bramble and Vine",
    "test": "The Gilded Fox, Pemberton's, Lotus Garden, The Old Forge, Casa Verde, Tamarind, The Hungry Heron, "
    "Zephyr, Market Kitchen, Fig and Thistle",
}


def _judge(examples: Rows, texts: list[str]) -> dict[str, Any]:
    mrs = [row["mr"] for row in examples]
    return {
        "examples": len(examples),
        "bleu": bleu(texts, [row["ref"] for row in examples]),
        "facts_stated": facts_stated(mrs, texts),
        "samples": list(zip(mrs, texts, strict=True))[:: max(1, len(texts) // 8)],
    }


def e2e_mr(run: Run) -> dict[str, Any]:
    table = write_csv(sample(e2e(run.data, "train"), 1000), run.work / "e2e.csv")
    model = run.train("e2e", table, "ref", **PLAIN)
    examples = run.scored(e2e_examples(run.data, run.split))
    return model.evaluate(examples, metric="perplexity")["metrics"] | _judge(examples, texts_of(model, examples))


def e2e_columns(run: Run) -> dict[str, Any]:
    rows = [in_columns(row) for row in sample(e2e(run.data, "train"), 1000)]
    model = run.train("e2e-columns", write_csv(rows, run.work / "e2e-columns.csv"), "ref", **PLAIN)
    examples = run.scored(e2e_examples(run.data, run.split))
    names = NEW_NAMES[run.split].split(", ")
    renamed = [in_columns(row) | {"name": names[i % len(names)]} for i, row in enumerate(sample(examples, 50))]
    copies = [(row["name"], text) for row, text in zip(renamed, texts_of(model, renamed), strict=True)]
    return _judge(examples, texts_of(model, [in_columns(row) for row in examples])) | {
        "kinds": model.inputs,
        "unseen_names_copied": 100 * sum(name in text for name, text in copies) / len(copies),
        "unseen_name_samples": copies[: len(names)],
    }


def small_table(run: Run) -> dict[str, Any]:
    table = write_csv(sample(e2e(run.data, "train"), 300), run.work / "small-table.csv")
    examples = run.scored(e2e_examples(run.data, run.split))
    return _judge(examples, texts_of(run.train("small-table", table, "ref", for_facts=False), examples))


def five_shot(run: Run) -> dict[str, Any]:
    examples = run.scored(e2e_examples(run.data, run.split))
    texts = prompted(sample(e2e(run.data, "train"), 300)[:5], [row["mr"] for row in examples])
    pairs = [(row["mr"], text) for row in examples for text in row["ref"]]
    return {
        "lm": PEER,
        **_judge(examples, texts),
        "facts_stated_by_references": facts_stated(*zip(*pairs, strict=True)),
    }


def imdb(run: Run) -> dict[str, Any]:
    size = {"epochs": 2, "batch_size": 16, "max_target_tokens": 64, "summary_rows": 0}
    rows, valid = sample(reviews(run.data, "train"), 1800), sample(reviews(run.data, "validation"), 100)
    model = run.train(
        "imdb", rows, "text", valid=valid, lm=DISTILGPT2, lean=False, kinds={"label": {"vectors": 64}}, **size
    )
    held = run.scored(sample(reviews(run.data, run.split), 1000))
    report = model.evaluate(held, metric=["perplexity", "input_use"])
    asked, seed = balanced(reviews(run.data, run.split), run.limit or 600), int(run.split == "validation")
    judged = {"metric": "accuracy", "classifier": reviews(run.data, "train"), "seed": seed} | REVIEW_SAMPLING
    accuracy = {f"guidance {weight}": model.evaluate(asked, guidance=weight, **judged) for weight in (1, 2)}
    rows = [{"label": label} for label in ("positive", "negative") * 3]
    samples = list(zip(rows, texts_of(model, rows, seed=0), strict=True))
    record = {key: report[key] for key in ("examples", "metrics", "input_use", "intervals")}
    return record | {"accuracy": accuracy, "samples": samples}


def lambada(run: Run) -> dict[str, Any]:
    return run_lambada(GPT2, str(run.data / "lambada" / "test.jsonl.xz"), "auto")


def noise_column(run: Run) -> dict[str, Any]:
    """Two columns with values of the same sort: each row's own attributes, and those of a random other row."""

    def with_noise(rows: Rows, pool: Rows) -> Rows:
        choose = partial(random.Random(1).choice, pool)
        return [{"first": choose()["mr"], "second": row["mr"], "ref": row["ref"]} for row in rows]

    train = e2e(run.data, "train")
    model = run.train("noise", with_noise(sample(train, 400), train), "ref", **PLAIN, epochs=1)
    held = e2e(run.data, run.split)
    report = model.evaluate(with_noise(sample(held, 200), held), metric="input_use")
    return {"noise": "first", **{key: report[key] for key in ("examples", "input_use", "intervals", "warnings")}}
