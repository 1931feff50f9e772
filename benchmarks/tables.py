"""Writes the manual's tables from the stored results: python benchmarks/tables.py

Published figures are those of Rush's talk "Pretraining for Generation", on Ziegler et al. (2019) and Edunov et al.
"""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import product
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
    """Each replaces the table or the list under its mark, such as <!-- imdb -->."""
    return re.sub(
        r"<!-- ([\w-]+) -->\n([|-].*\n)*",
        lambda old: f"<!-- {old[1]} -->\n{tables[old[1]]}\n" if old[1] in tables else old[0],
        text,
    )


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


def figures(record: dict[str, Any], keys: Iterable[str], digits: int = 1) -> list[str]:
    return ["" if record.get(key) is None else f"{record[key]:.{digits}f}" for key in keys]


SEEDS = range(2)


def headline() -> str:
    names = {"facts_stated": "Facts stated, %", "bleu": "BLEU", "good": "Right, % of all texts"}
    names |= {"good_of_passed": "Right, % of those that pass", "passed_of_faulty": "Faulty texts that pass, %"}
    seeds = [stored(f"e2e-facts-{seed}") for seed in SEEDS]
    runs = {"Trained by graftlm on 300 rows, mean of two runs": {k: fmean(run[k] for run in seeds) for k in names}}
    runs["Its instruction-tuned version, prompted with five examples"] = stored("five-shot")
    return table(["", *names.values()], ([title, *figures(run, names)] for title, run in runs.items()))


JUDGED = {"qags": "News", "diasumfact": "Chats and meetings", "summedits": "Edited summaries"}
JUDGED |= {"summaries": "Those three together", "webnlg": "Triples", "ragtruth_yelp": "Large records"}
JUDGED |= {"tata": "Tables, eight languages", "flickr": "Captions"}


def verdicts() -> str:
    ours, plain = (stored(f"verdicts-{system}")["sets"] for system in ("graftlm", "plain"))
    rows = []
    for name, title in JUDGED.items():
        auc, peer = "{:.2f} ({:.2f}–{:.2f})".format(*ours[name]["auc"]), plain.get(name)
        passes = (f"{ours[name][key][0]:.0f}" for key in ("false_pass", "faithful_pass"))
        rows.append([title, auc, f"{peer['auc'][0]:.2f}" if peer else "", *passes])
    return table(["Texts", "AUC", "Plain rule", "False texts that pass, %", "Faithful ones, %"], rows)


def decoding() -> str:
    works = stored("speed-cpu")["decoding"]["SmolLM2-135M"]
    exact = (engine for engine in works["single"] if "int8" not in engine)  # `large_lm_speed` has the rounded ones.
    engines = sorted(exact, key=lambda engine: engine.startswith("graftlm"))
    rows = ([engine, *(f"{works[work][engine]:.2f}" for work in ("single", "beams"))] for engine in engines)
    return table(["Seconds", "One short row", "Four long rows, 5 beams"], rows)


LARGE_SHAPES = ("Qwen3-4B", "Llama-3.2-3B")
RIVALS = {"int8": "Q8_0", "int4": "Q4_K_M"}  # Each of graftlm's forms is compared with this one of llama.cpp's.


def at(record: Any, *keys: Any) -> Any:
    """Returns None where a part has not been measured."""
    for key in keys:
        record = record.get(key) if isinstance(record, dict) else record and record[key]
    return record


def cell(value: float | None, form: str = ".1f") -> str:
    return "" if value is None else format(value, form)


def rate(part: dict[str, Any] | None, engine: str) -> str:
    seconds = at(part, "seconds", engine)
    return cell(seconds and part["tokens"] / seconds)


def large_lm_speed(record: dict[str, Any]) -> str:
    engines = [f"llama.cpp {form}" for form in ("Q8_0", "Q4_K_M", "Q4_K_M with imatrix", "Q4_0")]
    rows = []
    for engine in [*engines, "CTranslate2 int8", *(f"graftlm {form}" for form in RIVALS)]:
        rates = [rate(record.get(part), engine) for part in ("writing", "reading")]
        seconds = [
            cell(at(record, part, "seconds", engine), form) for part, form in (("shared", ".0f"), ("small", ".2f"))
        ]
        rise = at(record, "perplexity", "rises", engine)
        rows.append([engine, *rates, *seconds, f"{rise['rise']:.1%} ±{2 * rise['standard_error']:.1%}" if rise else ""])
    for form, rival in RIVALS.items():
        keys = ("times_as_fast", f"graftlm {form}", f"llama.cpp {rival}")
        ratios = (cell(at(record, part, *keys)) for part in ("writing", "reading", "shared", "small"))
        rows.append([f"{form}, times as fast as {rival}", *ratios, ""])
    head = ["", "Writing, tokens/s", "Reading, tokens/s", "64 rows, s", "135M, s"]
    return table([*head, "Rise in perplexity"], rows)


def large_lm_costs(record: dict[str, Any]) -> str:
    def one(*keys: Any, form: str = ".1f") -> str:
        return cell(at(record, *keys), form)

    def both(part: str, *keys: Any, form: str = ".1f") -> str:
        """Gives int8's figure, and int4's in brackets."""
        return "{} ({})".format(*(one(part, name, *keys, form=form) for name in RIVALS))

    def trained(part: str) -> str:
        seconds, loss = (
            one(part, "epochs", "cpu_seconds", form=".0f"),
            one(part, "history", -1, "valid_loss", form=".3f"),
        )
        return f"{one(part, 'gb')} GB and {seconds} CPU seconds, to a validation loss of {loss}"

    peaks = (both("memory", rows, judge, "gb") for judge in ("no judge", "verdicts") for rows in ("row", "table"))
    lines = (
        "One text reads the weights at {} ({}) of the memory's best bandwidth.".format(
            *(one("writing", "share_of_bandwidth", name, form=".0%") for name in RIVALS)
        ),
        "Writing peaks at {} GB for one restaurant, and {} for 16. With verdicts, it is {} and {}.".format(*peaks),
        f"Four tokens take {both('starts', 'first', 'cpu_seconds', form='.0f')} CPU seconds at the first start, and "
        f"{both('starts', 'second', 'cpu_seconds')} at the second. llama.cpp takes "
        f"{both('starts', 'llama.cpp', 'cpu_seconds')}.",
        f"Two epochs of LoRA in 12 layers, on 60 restaurants, take {trained('training')}. Unrounded, they take "
        f"{trained('training-unrounded')}.",
        f"An export to GGUF peaks at {one('export', '16', 'gb')} GB.",
        "SmolLM2-135M's perplexity rises by {} ({}).".format(
            *(one("small", "rises", f"graftlm {name}", "rise", form=".1%") for name in RIVALS)
        ),
        *(
            f"With random weights, {name}'s shape writes in {both(name, 'second', 'gb')} GB, trains 12 layers in "
            f"{one(name, 'training', 'gb')}, and exports in {one(name, 'export', 'gb')}."
            for name in LARGE_SHAPES
        ),
    )
    return "\n".join(f"- {line}" for line in lines)


def large_lm(record: dict[str, Any]) -> dict[str, str]:
    """The figures of large_lm.py's record. Those of parts that it lacks are empty."""
    return {"large-lm-speed": large_lm_speed(record), "large-lm-costs": large_lm_costs(record)}


PROSE_WORKS = {"products": "Products", "products-no-texts": "No texts", "taught": "Taught"}
PROSE_WORKS |= {"visits": "Visits", "people": "People", "games": "Games"}
PROSE_SYSTEMS = ("default", "small", "prompted")


def counted(share: dict[str, Any] | None) -> str:
    """With its 95% interval."""
    if not share:
        return ""
    bounds = " ({:.0%}–{:.0%})".format(*share["interval"]) if share["interval"] else ""
    return f"{share['count']}/{share['of']}{bounds}"


def prose_findings(run: dict[str, Any]) -> str:
    """What a work's target asks for besides true texts."""
    reading, measures = run.get("reading", {}), run["measures"]
    names = {"true_and_fit": "Fit", "echoes": "Echoes", "stated": "Facts", "right": "Numbers"}
    found = ["{}: {count}/{of}".format(name, **reading[key]) for key, name in names.items() if key in reading]
    if "praise" in reading:
        found += [f"opening: {measures['opening']['count']}", f"praise: {reading['praise']['count']}"]
    return "; ".join(found)


def prose(record: dict[str, Any]) -> str:
    """The figures of prose.py's record. Those of a run that has not been read are empty."""
    rows = []
    for (work, title), system in product(PROSE_WORKS.items(), PROSE_SYSTEMS):
        if run := at(record, "runs", work, system):
            training, writing = run["training"], run.get("writing_whole", run["writing"])
            costs = training["cpu_seconds"] / 60, max(training["gb"], writing["gb"]), writing["a_text"]["cpu_seconds"]
            true = counted(at(run, "reading", "true"))
            rows.append([f"{title}, {system}", true, prose_findings(run), *map(cell, costs)])
    return table(["Work", "True", "Also", "Training, min", "Peak GB", "A text, s"], rows)


def true_prose(record: dict[str, Any]) -> str:
    """The README's part of those figures."""
    titles = {work: title for work, title in PROSE_WORKS.items() if work != "taught"}
    titles["products-no-texts"] = "Products, with no texts"
    rows = [
        [title, *(counted(at(record, "runs", work, system, "reading", "true")) for system in PROSE_SYSTEMS)]
        for work, title in titles.items()
    ]
    return table(["True texts", "graftlm", "A small LM, tuned", "The large LM, prompted"], rows)


READ = ("grammatical", "not_redundant", "consistent", "typical")
LONG = {
    "imdb": "Reviews: {default[metrics][accuracy]:.1f}% of {default[rows]} follow their sentiment, and "
    "{default[metrics][repeated]:.1f}% repeat a sentence.",
    "stories": "Stories: prompt ranking is {default[metrics][ranking]:.1f}, and {default[ended][count]} of "
    "{default[rows]} stop by themselves. Of those read, {default[reading][ends][count]} have an ending.",
    "cnndm": "News: ROUGE-L is {default[metrics][rougeLsum]:.1f} on {default[rows]} articles, beside the first three "
    "sentences' {lead[metrics][rougeLsum]:.1f}. Of those read, {default[reading][true][count]} are true.",
    "charts": "Charts: CIDEr is {default[metrics][cider]:.2f} on {default[rows]} pictures, and "
    "{untrained[metrics][cider]:.2f} untrained. But only {default[reading][right][count]} of "
    "{default[reading][right][of]} figures read are right.",
    "notes": "Clinical notes: {default[metrics][sections]:.0f}% of {default[rows]} have their sections, and "
    "{default[metrics][repeated]:.0f}% repeat a sentence. Of those read, {default[reading][true][count]} are true.",
    "meetings": "Meetings: ROUGE-2 is {default[metrics][rouge2]:.1f} on {default[rows]}, and "
    "{cut[metrics][rouge2]:.1f} if they are cut at 2,048 tokens. Of those read, {default[reading][true][count]} and "
    "{cut[reading][true][count]} are true.",
    "needle": "{default[stated][count]} of {default[rows]} texts state a made-up fact from 32,768 tokens.",
}
READINGS = {"pieces": "Pieces", "cut": "Cut", "passages": "Chosen passages", "summaries": "Map-reduce"}


def long_texts(record: dict[str, Any]) -> str:
    lines = []
    for work, runs in ((work, record["runs"][work]) for work in LONG if work in record["runs"]):
        training, reading = runs["default"]["training"], runs["default"].get("reading")
        rows = f"{min(training['rows'], training['rows_seen']):,} rows" if training["rows_seen"] else "untuned"
        read = "; " + ", ".join(str(reading[key]["count"]) for key in READ) if reading else ""
        lines.append(f"- {LONG[work].format(**runs)} ({rows}, {training['cpu_minutes']:.0f} min{read})")
    return "\n".join(lines)


def readings(record: dict[str, Any]) -> str:
    """Compares the ways to read a long row."""
    runs = {name: record["runs"]["meetings"][name] for name in READINGS}
    rouge = ["ROUGE-2", *(f"{run['metrics']['rouge2']:.1f}" for run in runs.values())]
    true = ["True", *("{count}/{of}".format(**run["reading"]["true"]) for run in runs.values())]
    return table(["", *READINGS.values()], [rouge, true])


def findings(sentences: dict[str, str]) -> str:
    """Each sentence is filled in from the stored result of its name."""
    return "\n".join(f"- {sentence.format(numbered(stored(name)))} (`{name}`)" for name, sentence in sentences.items())


def numbered(record: Any) -> Any:
    """`str.format` looks up a key of digits as a number."""
    if isinstance(record, dict):
        return {int(key) if key.isdigit() else key: numbered(value) for key, value in record.items()}
    return record


WRITING = {
    "e2e-rules": "Under a length limit, a required name and three banned words, {0[obey]} of {0[examples]} restaurant "
    "texts obey, and they state {0[facts]:.1f}% of the facts. That model was fully tuned.",
    "webnlg": "Fully tuned on 500 rows of triples, a model names {0[entities_stated]:.0f}% of the entities in "
    "{0[examples]} rows of unseen categories. People's texts name {0[entities_stated_by_references]:.0f}%.",
    "order-fields": "From 459 spoken orders, a model of six labels gets {0[accuracy]:.0f}% of {0[examples]} other "
    "orders wholly right.",
    "photos-100": "On 100 photos with one caption each, SmolVLM-256M trains in {0[training][seconds]:.0f} seconds and "
    "{0[training][peak_gb]:.1f} GB, and gives a CIDEr of {0[metrics][cider]:.2f}.",
    "speech": "From 680 recordings, a frozen distilgpt2 names {0[accuracy]:.0f}% of {0[examples]} spoken digits.",
    "series": "From 1,500 generated series, it describes {0[accuracy][graftlm]:.0f}% of {0[examples]} events exactly. "
    "Copying the nearest row's text gets {0[accuracy][nearest_row]:.0f}%.",
    "preference": "After 40 corrections, {0[all][losses][preference][passed]:.0f}% of {0[all][rows]} texts pass with "
    "`rejected`, and {0[all][losses][cross-entropy][passed]:.0f}% without. It changes chrF by "
    "{0[all][losses][preference][gain][chrf][0]:.1f}.",
}
CHECKING = {
    "e2e-verdicts": "With one cell of its row changed, {0[kinds][changed][review]:.0f}% of people's restaurant texts "
    "get a review. With the row as it was, {0[kinds][right][review]:.1f}% do.",
    "visits": "Of clinical notes in which the data's authors found an invention, {0[passed_of_invented]:.0f}% pass, "
    "beside {0[passed_of_others]:.0f}% of the others. There are 33 of each.",
    "picture-verdicts": "Of true captions, {0[kinds][The caption][passed]:.0f}% pass. With something added "
    "{0[kinds][With something added][passed]:.0f}% do, and with a wrong colour "
    "{0[kinds][With a wrong colour][passed]:.0f}%.",
    "grounding": "Training leaves out {0[e2e][planted_dropped]:.0f}% of the sentences that were planted in restaurant "
    "texts, and {0[e2e][sentences_dropped]:.0f}% of the true ones.",
    "verdict-costs": "A verdict takes {0[cpu_seconds][short row]:.1f} CPU seconds for a short row, and "
    "{0[cpu_seconds][summary]:.1f} for the summary of an article.",
}
COSTS = {
    "laptop-e2e-300": "A default run on 300 restaurants takes {0[cpu_seconds]:.0f} CPU seconds and {0[gb]:.1f} GB, "
    "where `inspect` estimates {0[estimate][seconds]} and {0[estimate][memory_gb]}.",
    "laptop-products": "With the small LM, a shop's export takes {0[cpu_seconds]:.0f} CPU seconds, for an estimate of "
    "{0[estimate][seconds]}.",
    "race": "On 1,000 rows, graftlm reaches a validation loss of {0[graftlm][3][valid_loss]:.2f} in "
    "{0[graftlm][3][seconds]:,.0f} CPU seconds. Transformers' `Trainer` tunes every weight, and reaches "
    "{0[Trainer][3][valid_loss]:.2f} in {0[Trainer][3][seconds]:,.0f}.",
    "large-table": "Preparing a million rows takes {0[1000000][preparation_cpu_seconds]:.0f} CPU seconds. With a tiny "
    "LM, training then peaks at {0[1000000][peak_megabytes]:,.0f} MB.",
    "large-table-generate": "Writing for 20,000 rows peaks at {0[csv][20000]:.0f} MB with a tiny LM, and for 200,000 "
    "at {0[csv][200000]:.0f} MB.",
    "large-table-inspect": "`inspect` reads {0[2000000][rows_per_second]:,.0f} rows a second of a large CSV file.",
    "serving-sharing": "A server writes {0[tokens_per_second][1]:.0f} tokens a second for one client, and "
    "{0[tokens_per_second][16]:.0f} for 16.",
    "serving-soak": "From the 1,000th to the 10,000th request, a server of tiny models grows from "
    "{0[megabytes_after][1000]:.0f} to {0[megabytes_after][10000]:.0f} MB.",
    "export-e2e": "Exported to llama.cpp, a fully tuned model writes the same text for {0[llama.cpp, 16 bits][same]} "
    "of {0[rows]} validation rows in 16 bits, and for {0[llama.cpp, 8 bits][same]} in 8 bits.",
}
APP = {
    "app-first": "From a dropped sheet to five checked texts takes {0[seconds][five_texts][median]} seconds.",
    "app-speed": "With 50,000 rows, the first screen takes {0[idle_ms][first_screen][median]} ms, and "
    "{0[while_writing_ms][first_screen][median]} while the model writes.",
    "app-review": "Of 1,000 judged texts, {0[risks][0][wrong_among_passes]:.1%} of the passes are wrong. A risk of 5% "
    "holds in {0[risks][0][holds]:.0%} of simulated reviews, but only {0[risks][0][approves_some]:.0%} approve any "
    "unread, and it holds in {0[risks][0][holds_where_it_approves]:.0%} of those. On average, "
    "{0[risks][0][share_read]:.0%} of the rows are read. At a risk of 10%, that is {0[risks][1][share_read]:.0%}.",
    "app-products": "After 20 corrections, {0[after_corrections][in_style]} of 20 other products take the house style, "
    "and {0[after_corrections][passed]} pass, against {0[before][passed]} before. A round of learning adds nothing.",
    "app-products-reading": "A model finds {0[after_corrections][true]} of them true, against {0[before][true]}.",
}
LENGTHS = {
    "long-costs": "A row of {0[long][tokens]:,} tokens is {0[ratios][tokens]:.1f} times as long as another, and takes "
    "{0[ratios][cpu_seconds]:.1f} times the time. Memory beyond the slots goes from {0[short][other_gb]:.2f} to "
    "{0[long][other_gb]:.2f} GB.",
    "token-costs": "With steering and rules, the host's work for the thousandth token is "
    "{0[costs][steering with rules, 4 beams][ratio]:.2f} times that for an early one.",
}
RESEARCH = {
    "imdb": "With 1,800 reviews and 64 vectors for the label, accuracy is "
    "{0[accuracy][guidance 1][metrics][accuracy]:.1f}. A guidance of 2 raises it to "
    "{0[accuracy][guidance 2][metrics][accuracy]:.1f}.",
    "lambada": "On LAMBADA, `graftlm lambada` gives GPT-2 a strict accuracy of {0[metrics][strict]:.2f}, where "
    "lm-evaluation-harness gives 32.56.",
}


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
        "cnndm": talk(SUMMARIES, news),
        "tldr": talk(SUMMARIES, posts),
        "stories": talk({"perplexity": "Perplexity", "ranking": "Prompt ranking"}, stories),
        "image-captions": talk({"cider": "CIDEr", "bleu": "BLEU", "perplexity": "Perplexity"}, captions),
        "translation": translation(),
        "headline": headline(),
        "verdicts": verdicts(),
        "decoding": decoding(),
        **large_lm(stored("large-lm")),
        "prose": prose(stored("prose")),
        "true-prose": true_prose(stored("prose")),
        "long": long_texts(stored("long")),
        "readings": readings(stored("long-validation")),
        "lengths": findings(LENGTHS),
        "writing": findings(WRITING),
        "checking": findings(CHECKING),
        "costs": findings(COSTS),
        "app": findings(APP),
        "research": findings(RESEARCH),
    }


if __name__ == "__main__":
    for page in (DOCS.parent / "README.md", *DOCS.rglob("*.md")):
        page.write_text(with_tables(page.read_text(encoding="utf-8"), tables()), encoding="utf-8")
