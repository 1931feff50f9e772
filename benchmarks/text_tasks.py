"""Tasks whose inputs are text and labels."""

from typing import Any

from corpora import Rows, balanced, e2e, e2e_examples, reviews, sample
from facts import facts_stated
from few_shot import PEER, prompted
from harness import DISTILGPT2, GPT2, Run, bleu, texts_of

from graftlm.research.lambada import run_lambada

REVIEW_SAMPLING = {"temperature": 0.7, "max_new_tokens": 64}


def _judge(examples: Rows, texts: list[str]) -> dict[str, Any]:
    mrs = [row["mr"] for row in examples]
    return {
        "examples": len(examples),
        "bleu": bleu(texts, [row["ref"] for row in examples]),
        "facts_stated": facts_stated(mrs, texts),
        "samples": list(zip(mrs, texts, strict=True))[:: max(1, len(texts) // 8)],
    }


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
