"""Class accuracy: how often a classifier that knows nothing of the model gives a text the label that was asked for."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from graftlm.core.errors import DataError, SettingError
from graftlm.core.pretrained import Reference
from graftlm.core.views import chunks, mapped, sample
from graftlm.evaluation.faithfulness import MetricInputs, row_metrics
from graftlm.evaluation.metrics import Metric, References

FOLDS, BATCH = 5, 16
Classify = Callable[[Sequence[str]], list[str]]


def built_in(texts: Sequence[str], labels: Sequence[str]) -> Classify:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    if len(set(labels)) == 1:
        return lambda others: [labels[0]] * len(others)
    features = TfidfVectorizer(sublinear_tf=True, token_pattern=r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+|[^\w\s]")
    model = make_pipeline(features, LogisticRegression(C=4, class_weight="balanced", max_iter=1000)).fit(texts, labels)
    return lambda others: model.predict(list(others)).tolist()


def pretrained(name: str, labels: Sequence[str], others: Sequence[str]) -> Classify:
    """Loads a classifier, whose labels are matched to the column's by name. It reads only the start of a long text.

    It chooses among the `labels` that the rows ask for and the column's `others`. If those are just one, it chooses
    among all its own.
    """
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = Reference(name).load_model(AutoModelForSequenceClassification)
    tokenizer = Reference(name).load(AutoTokenizer)
    label_ids = {label.casefold(): index for index, label in model.config.id2label.items()}
    if missing := [label for label in labels if label.casefold() not in label_ids]:
        raise SettingError(
            f"The classifier {name} has no label {missing[0]!r}; it has {', '.join(list(label_ids)[:20])}.",
            "Name one with the column's labels, or give --classifier a table of real texts.",
        )
    known = {label.casefold(): label for label in (*others, *labels) if label.casefold() in label_ids}
    rivals = list(known if len(known) > 1 else label_ids)
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))

    @torch.inference_mode()
    def classify(texts: Sequence[str]) -> list[str]:
        size, chosen = BATCH if tokenizer.pad_token else 1, []
        for start in range(0, len(texts), size):
            part = list(texts[start : start + size])
            batch = tokenizer(part, padding=size > 1, truncation=True, max_length=limit, return_tensors="pt")
            chosen += model(**batch).logits[:, [label_ids[label] for label in rivals]].argmax(1).tolist()
        return [known.get(rivals[index], rivals[index]) for index in chosen]

    return classify


@row_metrics.register("accuracy")
class Accuracy(Metric):
    """The percentage of texts that a classifier gives the label that was asked for. Each label weighs the same."""

    def __init__(self, inputs: MetricInputs) -> None:
        self.inputs = inputs
        labels = {name: sorted({row[name] for row in inputs.cells if name in row}) for name in inputs.labels}
        self.labels = {name: values for name, values in labels.items() if values}
        if not self.labels:
            raise SettingError("The metric accuracy needs a label input.", "Drop it, or make a column one with --kind.")
        named = self.labels if inputs.classifier else {}
        self.pretrained = {name: pretrained(str(inputs.classifier), named[name], inputs.labels[name]) for name in named}
        taught = {name for cells, _ in inputs.labelled for name in cells}
        if inputs.labelled and (name := next((name for name in self.labels if name not in taught), None)):
            raise DataError(f"The classifier's table has no labels in {name!r}.", "Give --classifier one that has.")

    def counts(self, outputs: Sequence[str], references: References) -> np.ndarray:
        generated, real = np.concatenate([self._column(name, outputs, references) for name in self.labels], 2)
        labelled = self.inputs.labelled
        taught = f"{len(labelled)} given texts" if labelled else f"the references, in {FOLDS} folds"
        self.settings = {
            "classifier": self.inputs.classifier or f"TF-IDF and logistic regression, trained on {taught}",
            "columns": list(self.labels),
            "on_real_texts": self.score(real.sum(0)),
        }
        return generated

    def _column(self, name: str, outputs: Sequence[str], references: References) -> np.ndarray:
        """Returns each example's hit and try under each label: for the outputs, and then for the first references."""
        inputs, labels = self.inputs, self.labels[name]
        wanted = [row.get(name, "") for row in inputs.cells]
        # In the order of their labels, so that each fold gets every label.
        rows = sorted((index for index, label in enumerate(wanted) if label), key=wanted.__getitem__)
        counts = np.zeros((2, len(outputs), len(labels), 2))
        one_fold = bool(inputs.classifier or inputs.labelled) or len(rows) < 2
        for held in [rows] if one_fold else filter(None, (rows[fold::FOLDS] for fold in range(FOLDS))):
            if inputs.classifier:
                classify = self.pretrained[name]
            else:  # Without real texts of its own, it learns from the references of the other folds.
                pairs = [(text, cells[name]) for cells, text in inputs.labelled if name in cells]
                others = sample(sorted(set(rows) - set(held)) or rows)
                pairs = pairs or [(text, wanted[index]) for index in others for text in references[index]]
                classify = built_in(*zip(*pairs, strict=True))
            for hits, texts in zip(counts, (outputs, mapped(references, itemgetter(0))), strict=True):
                for indices in (held[places.start : places.stop] for places in chunks(len(held))):
                    for index, label in zip(indices, classify([texts[index] for index in indices]), strict=True):
                        hits[index, labels.index(wanted[index])] = label == wanted[index], 1
        return counts.reshape(2, len(outputs), -1)

    def score(self, sums: np.ndarray) -> float:
        columns = np.split(sums.reshape(-1, 2), np.cumsum(list(map(len, self.labels.values())))[:-1])
        tried = [column[column[:, 1] > 0] for column in columns]
        return 100 * float(np.mean([np.mean(column[:, 0] / column[:, 1]) for column in tried if len(column)] or [0]))

    def warnings(self, counts: np.ndarray) -> list[str]:
        taught = [cells for cells, _ in self.inputs.labelled] or self.inputs.cells
        return [
            f"The classifier saw only one label in {name!r}, so its accuracy says nothing. "
            "Give --classifier a table of real texts with every label."
            for name in self.labels
            if name not in self.pretrained and len({cells[name] for cells in taught if name in cells}) < 2
        ]
