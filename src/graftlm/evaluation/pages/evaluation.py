"""The page of `evaluate --report`."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from graftlm.checking.claims import Claims
from graftlm.data.examples import Example
from graftlm.evaluation.likelihood import losses
from graftlm.evaluation.metrics import Chrf
from graftlm.evaluation.pages.attention import attention_picture
from graftlm.evaluation.pages.cells import entry, input_entries
from graftlm.evaluation.pages.charts import line_chart
from graftlm.evaluation.pages.html import Markup, page, table, tag, with_interval
from graftlm.evaluation.report import Report
from graftlm.inference.backend import Runtime
from graftlm.inference.generate import generate

SHOWN, SHOWN_REFERENCES = 5, 3


def evaluation_page(runtime: Runtime, record: dict[str, Any], examples: Sequence[Example], report: Report) -> str:
    spec, intervals = runtime.model.spec, report["intervals"]
    scores = [
        [name, with_interval(value, intervals["metrics"][name]), tag("small", _settings(report["settings"].get(name)))]
        for name, value in report["metrics"].items()
    ]
    uses = [[name, with_interval(rise, intervals["input_use"][name], 4)] for name, rise in report["input_use"].items()]
    about = f"{spec.method} on {spec.lm}, tune {spec.tune}. {len(examples)} examples. Small figures are 95% intervals."
    return page(
        f"Evaluation of {spec.target}",
        tag("p", about),
        [tag("p", message, class_="warning") for message in report["warnings"]],
        [tag("h2", "Scores"), table(["Metric", "Score", "Settings"], scores)] if scores else None,
        tag("p", tag("small", f"Decoding: {_settings(own)}")) if (own := report["settings"].get("decoding")) else None,
        [tag("h2", "Input use"), table(["Column", "Rise of the loss when shuffled, in nats per token"], uses)]
        if uses
        else None,
        (curves := _curves(record.get("stages", []))) and [tag("h2", "Training"), curves],
        _examples(runtime, examples, report),
    )


def _settings(settings: dict[str, Any] | None) -> str:
    return "; ".join(
        f"{key}: {own if isinstance(own, str) else json.dumps(own)}" for key, own in (settings or {}).items()
    )


def _curves(stages: Sequence[dict[str, Any]]) -> list[Markup]:
    charts = []
    for stage in (own for own in stages if "history" in own):
        lines = {
            title: [(point["step"], point[key]) for point in stage["history"] if point.get(key) is not None]
            for title, key in (("training", "train_loss"), ("validation", "valid_loss"))
        }
        charts.append(line_chart(f"Loss of the {stage['train'] or 'whole'} model", "step", lines))
    return charts


def _examples(runtime: Runtime, examples: Sequence[Example], report: Report) -> list[Any]:
    """Ranked by the texts that the metrics had written, or else by the references' loss."""
    model = runtime.model
    if report.results:
        metric, texts = Chrf(), [result.text for result in report.results]
        by, values = "chrF", list(map(metric.score, metric.counts(texts, [own.references for own in examples])))
        order = np.argsort(values, kind="stable")[::-1].tolist()
    else:
        found = losses(runtime, model.preprocessor.examples(examples)) if report.losses is None else report.losses
        by, values = "loss per token", (found[:, 0] / found[:, 1]).tolist()
        order = np.argsort(values, kind="stable").tolist()
    count = min(SHOWN, -(-len(order) // 2))
    groups = {"Best": order[:count], "Worst": order[count:][::-1][:count]}
    shown = [index for own in groups.values() for index in own]
    if report.results:
        results = {index: report.results[index] for index in shown}
    else:
        written = generate(runtime, [examples[index].inputs for index in shown], report.decoding)
        results = dict(zip(shown, written, strict=True))
    claims = Claims(model.columns.labels, model.spec.frame.prompt)

    def article(index: int, first: bool) -> Markup:
        example, text = examples[index], results[index].text
        cells = model.columns.all_to_text(example.inputs)
        entries = [*input_entries(model.columns, example.inputs), entry("Written", tag("b", text))]
        if cells and not model.spec.few_inputs and (unsupported := claims.unsupported(text, cells)):
            entries.append(entry("No input gave", ", ".join(unsupported)))
        entries += [entry("Reference", own) for own in example.references[:SHOWN_REFERENCES]]
        picture = attention_picture(model, example.inputs, text, f"example-{index}")
        details = picture and tag("details", tag("summary", "Where it looked"), picture, open="" if first else None)
        return tag(
            "article", tag("p", tag("small", f"{example.place}; {by} {values[index]:.2f}")), tag("dl", entries), details
        )

    return [
        [tag("h2", f"{title} examples"), [article(index, index == order[0]) for index in own]]
        for title, own in groups.items()
        if own
    ]
