"""Writes the manual's tables from the stored results: python benchmarks/tables.py

Published figures are those of Rush's talk "Pretraining for Generation", on Ziegler et al. (2019) and Edunov et al.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
Lines = Iterable[tuple[str, str, str]]  # a title, a stored result, and what was published


def stored(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def with_tables(text: str, tables: dict[str, str]) -> str:
    """Each replaces the table under its mark, such as <!-- imdb -->."""
    return re.sub(
        r"<!-- ([\w-]+) -->\n(\|.*\n)*",
        lambda old: f"<!-- {old[1]} -->\n{tables[old[1]]}\n" if old[1] in tables else old[0],
        text,
    )


def fill_page(page: Path, tables: dict[str, str]) -> None:
    page.write_text(with_tables(page.read_text(encoding="utf-8"), tables), encoding="utf-8")


def score(record: dict[str, Any], metric: str) -> str:
    """With half the width of its 95% interval."""
    if metric not in record["metrics"]:
        return ""
    scale, bounds = 100 if metric == "cider" else 1, record.get("intervals", {}).get("metrics", {}).get(metric)
    value = record["metrics"][metric] * scale
    spread = f" ±{(bounds[1] - bounds[0]) / 2 * scale:.1f}" if bounds and metric != "perplexity" else ""
    return f"{value:,.{int(value < 1000)}f}{spread}"


def size(record: dict[str, Any]) -> str:
    settings = record.get("training") or record.get("settings", {})
    trains = "epochs" in settings and settings.get("method") != "zero-shot"
    return f"{record['rows']:,} × {settings['epochs']}" if trains else "none"


def talk(metrics: dict[str, str], lines: Lines) -> str:
    rows = []
    for title, name, published in lines:
        record = stored(f"talk/{name.partition(' ')[0]}")
        scores = record[name.partition(" ")[2]] if " " in name else record
        rows.append([title, size(record), *(score(scores, metric) for metric in metrics), published])
    return table(["Model", "Rows × epochs", *metrics.values(), "Published"], rows)


REVIEWS = {"perplexity": "Perplexity", "accuracy": "Accuracy"}
SUMMARIES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeLsum": "ROUGE-L", "perplexity": "Perplexity"}


def imdb() -> str:
    real = stored("talk/imdb-psa-800")["settings"]["accuracy"]["on_real_texts"]
    lines = [
        ("GPT-2, untrained, on 400 tokens", "imdb-gpt2-long", "41.21"),
        ("The LM, untrained", "imdb-distilgpt2", ""),
        ("Simple fusion", "imdb-simple-fusion-800", "38.31, 65.1"),
        ("Transformer", "imdb-transformer-800", "105.43, 92.7"),
        ("Repr", "imdb-repr-800", "39.69, 72.7"),
        ("Context-Attn", "imdb-context-attn-800", "40.74, 88.8"),
        ("PSA", "imdb-psa-800", "34.80, 92.3"),
        ("PSA, GPT-2 345M", "imdb-psa-gpt2-medium-200", "30.26, 92.4"),
    ]
    return talk(REVIEWS, lines) + f"\n| Real reviews, whole |  |  | {real:.1f} | 90.1 |"


def cpu_size() -> str:
    record = stored("imdb")
    rows = [[name.capitalize(), score(run, "accuracy")] for name, run in record["accuracy"].items()]
    rows += [["Perplexity", score(record, "perplexity")], ["`input_use`", f"{record['input_use']['label']:.4f}"]]
    return table(["1,800 reviews, 2 epochs", "Accuracy, or the figure"], rows)


def curve(name: str) -> list[str]:
    return [score(stored(f"talk/imdb-{name}"), metric) for metric in REVIEWS]


def low_data() -> str:
    sizes = {"50": "repeated-50", "200": "repeated-200", "800": "800"}
    rows = [[count, *curve(f"psa-{name}"), *curve(f"transformer-{name}")] for count, name in sizes.items()]
    return table(["Reviews", "PSA: perplexity", "accuracy", "Transformer: perplexity", "accuracy"], rows)


def model_size() -> str:
    rows = [
        ["distilgpt2, 82M", curve("distilgpt2")[0], *curve("psa-200"), *curve("psa-800")],
        ["GPT-2, 124M", curve("gpt2")[0], *curve("psa-gpt2-200"), *curve("psa-gpt2-800")],
        ["GPT-2, 355M", "", *curve("psa-gpt2-medium-200"), "", ""],
    ]
    head = ["Untrained: perplexity", "200 reviews: perplexity", "accuracy", "800 reviews: perplexity", "accuracy"]
    return table(["LM", *head], rows)


def rule_costs() -> str:
    record, rows = stored("rule-costs"), []
    for name, costs in record["searches"].items():
        without, ruled = costs["without"], costs["with"]
        figures = [
            f"{without['seconds']:.1f}",
            f"{ruled['seconds']:.1f}",
            f"{ruled['seconds'] / without['seconds']:.2f}",
        ]
        rows.append([name.capitalize(), *figures, str(without["obey"]), str(ruled["obey"])])
    head = ["Seconds without", "with the rules", "Ratio", f"Of {record['examples']} texts, obey without", "with"]
    return table(["Search", *head], rows)


def translation() -> str:
    lines = [
        ("Transformer", "transformer", "21.4"),
        ("SRC-ELMO", "src-elmo", "26.6"),
        ("SRC-ELMO + SHDEMB", "src-elmo-shdemb", "29.0"),
        ("SRC-FT", "src-ft", "24.3"),
        ("TGT-ELMO", "tgt-elmo", "21.3"),
        ("TGT-FT", "tgt-ft", "24.2"),
        ("Repr", "repr", ""),
        ("PSA, the LM reads the German", "psa-translation", ""),
        ("PSA, a new encoder", "psa-translation-new-encoder", ""),
        ("PSA, a frozen German BERT", "psa-translation-bert", ""),
    ]
    records = [(title, stored(f"methods/{name}"), published) for title, name, published in lines]
    rows = [
        [title, size(run), f"{run['loss'][0]:.2f}", f"{run['score'][0]:.1f}", theirs] for title, run, theirs in records
    ]
    return table(["Model", "Rows × epochs", "Loss", "BLEU", "Published BLEU"], rows)


def lambada() -> str:
    scores = stored("lambada")["metrics"]
    others = {"strict": "32.56", "stop_word_filter": "41.98", "last_token": "46.67", "last_word_perplexity": "40.06"}
    return table(
        ["Score", "graftlm", "Elsewhere"],
        ([f"`{key}`", f"{scores[key]:.2f}", theirs] for key, theirs in others.items()),
    )


def present(titles: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Maps the title of each result that has been stored to that result."""
    return {title: stored(name) for name, title in titles.items() if (RESULTS / f"{name}.json").exists()}


def figures(record: dict[str, Any], keys: Iterable[str], digits: int = 1) -> list[str]:
    return ["" if record.get(key) is None else f"{record[key]:.{digits}f}" for key in keys]


SEEDS = range(2)


def e2e_facts() -> str:
    names = {"facts_stated": "Facts, %", "complete": "Complete, %", "bleu": "BLEU", "good": "Right, %"}
    names |= {"good_of_passed": "Passes that are right, %", "passed_of_good": "Right texts that pass, %"}
    rows = []
    for seed in SEEDS:
        run = stored(f"e2e-facts-{seed}")
        faulty = f"{run['passed_of_faulty'] * run['faulty'] / 100:.0f} of {run['faulty']}"
        rows.append([f"Seed {seed}", *figures(run, names), faulty])
    return table(["Model", *names.values(), "Faulty texts that pass"], rows)


def headline() -> str:
    names = {"facts_stated": "Facts stated, %", "bleu": "BLEU", "good": "Right, % of all texts"}
    names |= {"good_of_passed": "Right, % of those that pass", "passed_of_faulty": "Faulty texts that pass, %"}
    seeds = [stored(f"e2e-facts-{seed}") for seed in SEEDS]
    runs = {"Trained by graftlm on 300 rows, mean of two runs": {k: fmean(run[k] for run in seeds) for k in names}}
    runs["Its instruction-tuned version, prompted with five examples"] = stored("five-shot")
    return table(["", *names.values()], ([title, *figures(run, names)] for title, run in runs.items()))


def webnlg() -> str:
    names = {"entities_stated": "Entities, %", "entities_stated_by_references": "In the references, %", "bleu": "BLEU"}
    return table(["Model", *names.values()], [["`--tune full`", *figures(stored("webnlg"), names)]])


JUDGED = {"qags": "News (QAGS)", "diasumfact": "Chats and meetings (DiaSumFact)", "summedits": "Edited (SummEdits)"}
JUDGED |= {"summaries": "Those three together", "webnlg": "Triples (WebNLG)", "ragtruth_yelp": "Businesses (RAGTruth)"}
JUDGED |= {"tata": "Tables in eight languages (TaTA)", "flickr": "Captions (Flickr8k)"}
SYSTEMS = {"graftlm": "graftlm", "plain": "The plain rule", "before": "The rules before"}


def verdicts(key: str, digits: int) -> list[list[str]]:
    def cell(found: dict[str, Any] | None) -> str:
        return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(*found[key], d=digits) if found else ""

    sets = [stored(f"verdicts-{system}")["sets"] for system in SYSTEMS]
    return [[cell(each.get(name)) for each in sets] for name in JUDGED]


def verdict_auc() -> str:
    rows = ([title, *cells] for title, cells in zip(JUDGED.values(), verdicts("auc", 2), strict=True))
    return table(["AUC", *SYSTEMS.values()], rows)


def verdict_passes() -> str:
    each = zip(JUDGED.values(), verdicts("false_pass", 0), verdicts("faithful_pass", 0), strict=True)
    rows = ([title, *(f"{a}; {b}" if a else "" for a, b in zip(*shares, strict=True))] for title, *shares in each)
    return table(["False texts that pass; faithful ones, %", *SYSTEMS.values()], rows)


def by_kind(name: str, key: str, head: Sequence[str]) -> str:
    kinds = stored(name)["kinds"].items()
    return table(head, ([kind.capitalize(), str(found["texts"]), f"{found[key]:.1f}"] for kind, found in kinds))


def grounding() -> str:
    names = {"emptied": "Texts emptied, %", "sentences_dropped": "Sentences dropped, %"}
    names |= {"cells_dropped": "Cells dropped, %", "planted_dropped": "Planted sentences dropped, %"}
    runs = {title: stored("grounding")[name] for name, title in (("e2e", "E2E"), ("webnlg", "WebNLG"))}
    rows = ([title, str(run["texts"]), *figures(run, names)] for title, run in runs.items())
    return table(["Data", "Texts", *names.values()], rows)


def verdict_costs() -> str:
    seconds = stored("verdict-costs")["cpu_seconds"]
    return table(["", *(name.capitalize() for name in seconds)], [["CPU seconds", *figures(seconds, seconds, 2)]])


def large_table() -> str:
    names = {"file_megabytes": "CSV, MB", "preparation_cpu_seconds": "Preparation, CPU seconds"}
    names |= {"preparation_peak_megabytes": "Its peak, MB", "peak_megabytes": "The run's peak, MB"}
    rows = ([f"{int(count):,}", *(f"{run[key]:,.0f}" for key in names)] for count, run in stored("large-table").items())
    return table(["Rows", *names.values()], rows)


def large_inspect() -> str:
    names = {
        "rows_per_second": "Rows a second",
        "times_dict_reader": "Time, over the peer's",
        "peak_megabytes": "Peak MB",
    }
    runs = stored("large-table-inspect").items()
    return table(
        ["Rows", *names.values()], ([f"{int(n):,}", *(f"{run[key]:,.0f}" for key in names)] for n, run in runs)
    )


def large_commands() -> str:
    rows = [
        [
            f"`{command}`",
            suffix,
            *(f"{peak:,.0f}" for peak in peaks.values()),
            f"{peaks['200000'] / peaks['20000']:.2f}",
        ]
        for command in ("generate", "evaluate")
        if (RESULTS / f"large-table-{command}.json").exists()
        for suffix, peaks in stored(f"large-table-{command}").items()
    ]
    return table(["Command", "Format", "Peak MB at 20,000 rows", "At 200,000", "Ratio"], rows)


def serving() -> str:
    shared, soak = stored("serving-sharing"), stored("serving-soak")
    one, many = shared["tokens_per_second"].values()
    rows = [
        ["Tokens a second: 1 client, 16 clients", f"{one:.0f}, {many:.0f} ({many / one:.1f} times)"],
        ["Answers of the 16 that equal their lone one", str(shared["equal_to_lone"])],
        [
            "MB: eight grafts in one server, two servers with one each",
            ", ".join(f"{size:,.0f}" for size in shared["megabytes"].values()),
        ],
        [
            "Mixed requests",
            "; ".join(f"{count:,} {name.replace(':', ',')}" for name, count in soak["outcomes"].items()),
        ],
        ["Times that a model in use was replaced meanwhile", str(soak["replaced"])],
        ["MB after each 1,000 requests", "; ".join(f"{size:,.0f}" for size in soak["megabytes_after"].values())],
    ]
    return table(["What", "Measured"], rows)


def export() -> str:
    rows = []
    for title, name in (("Restaurants", "export-e2e"), ("Photos", "export-photos")):
        record = stored(name) if (RESULTS / f"{name}.json").exists() else {}
        for engine, found in ((key, value) for key, value in record.items() if key != "rows"):
            same, size = (f"{found['same']} of {record['rows']}", f"{found['mb']:.0f}") if "mb" in found else ("", "")
            rows.append([title, engine, same, f"{found['bleu']:.1f}", size])
    return table(["Model", "Engine", "Texts equal to graftlm's", "BLEU", "MB"], rows)


def race() -> str:
    curves = stored("race")
    rows = [
        [str(points[0]["step"]), *(f"{point['valid_loss']:.3f} after {point['seconds']:,.0f} s" for point in points)]
        for points in zip(*curves.values(), strict=True)
    ]
    return table(["Validation loss at step", *curves], rows)


def default_runs() -> str:
    runs = {"E2E, 300 rows": stored("laptop-e2e-300"), "The shop's export, no pictures": stored("laptop-products")}
    rows = [
        [
            name,
            f"{run['cpu_seconds']:.0f}",
            str(run["estimate"]["seconds"]),
            f"{run['gb']:.1f}",
            str(run["estimate"]["memory_gb"]),
        ]
        for name, run in runs.items()
    ]
    return table(["Table", "CPU seconds", "Estimated", "Peak GB", "Estimated"], rows)


def tables() -> dict[str, str]:
    news = [
        ("CopyTransformer", "cnndm-transformer-2000", "39.94, 17.73, 37.09, 8.21"),
        ("Repr", "cnndm-repr-300", "37.09, 13.77, 33.99, 13.58"),
        ("Context-Attn", "cnndm-context-attn-300", "40.59, 18.17, 37.24, 6.68"),
        ("PSA, a new encoder", "cnndm-psa-new-encoder-300", "40.72, 18.38, 37.46, 6.43"),
        ("PSA, the LM reads", "cnndm-psa-300 without_selection", ""),
        ("The same + BU", "cnndm-psa-300", "41.62, 18.66, 38.46, 6.43"),
    ]
    posts = [
        ("Zero-shot", "tldr-zero-shot-50", ""),
        ("CopyTransformer", "tldr-transformer-2000", ""),
        ("PSA, the LM reads", "tldr-psa-400", "22, 6, 17"),
    ]
    stories = [
        ("Transformer", "stories-transformer-700", "29.80, 80.6"),
        ("Repr", "stories-repr-700", "21.16, 77.8"),
        ("Context-Attn", "stories-context-attn-700", "none, 9.3"),
        ("PSA, a new encoder", "stories-psa-new-encoder-700", "21.21, 80.3"),
        ("PSA, the LM reads", "stories-psa-700", ""),
    ]
    captions = [
        ("Repr", "captions-repr-400", "19.3, 7.2"),
        ("Context-Attn", "captions-context-attn-400", "22.6, 7.6"),
        ("PSA", "captions-psa-400", "24.0, 8.3"),
    ]
    return {
        "imdb": imdb(),
        "imdb-cpu-size": cpu_size(),
        "low-data": low_data(),
        "model-size": model_size(),
        "cnndm": talk(SUMMARIES, news),
        "tldr": talk(SUMMARIES, posts),
        "stories": talk({"perplexity": "Perplexity", "ranking": "Prompt ranking"}, stories),
        "image-captions": talk({"cider": "CIDEr", "bleu": "BLEU", "perplexity": "Perplexity"}, captions),
        "translation": translation(),
        "lambada": lambada(),
        "race": race(),
        "default-runs": default_runs(),
        "headline": headline(),
        "e2e-facts": e2e_facts(),
        "rule-costs": rule_costs(),
        "webnlg": webnlg(),
        "verdict-auc": verdict_auc(),
        "verdict-passes": verdict_passes(),
        "e2e-verdicts": by_kind("e2e-verdicts", "review", ["The row", "Texts", "Review, %"]),
        "picture-verdicts": by_kind("picture-verdicts", "passed", ["Text", "Texts", "Pass, %"]),
        "grounding": grounding(),
        "verdict-costs": verdict_costs(),
        "large-table": large_table(),
        "large-commands": large_commands(),
        "large-inspect": large_inspect(),
        "serving": serving(),
        "export": export(),
    }


if __name__ == "__main__":
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        fill_page(page, tables())
