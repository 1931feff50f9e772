"""Class accuracy: how often a classifier that knows nothing of the model gives a text the label that was asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from graftlm.core.errors import GraftError
from graftlm.core.pretrained import Reference
from graftlm.evaluation.faithfulness import MetricInputs, row_metrics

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
    """Its labels are matched to the column's by name, ignoring case. It reads the start of a long text.

    It chooses among the `labels` that were asked for and the column's `others`, or if that is one, among all its own.
    """
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = Reference(name).load_model(AutoModelForSequenceClassification)
    tokenizer = Reference(name).load(AutoTokenizer)
    own = {label.casefold(): index for index, label in model.config.id2label.items()}
    if missing := [label for label in labels if label.casefold() not in own]:
        raise GraftError(
            f"The classifier {name} has no label {missing[0]!r}; it has {', '.join(list(own)[:20])}. "
            "Name one with the column's labels, or give --classifier a table of real texts."
        )
    known = {label.casefold(): label for label in (*others, *labels) if label.casefold() in own}
    rivals = list(known if len(known) > 1 else own)
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))

    @torch.inference_mode()
    def classify(texts: Sequence[str]) -> list[str]:
        size, chosen = BATCH if tokenizer.pad_token else 1, []
        for start in range(0, len(texts), size):
            part = list(texts[start : start + size])
            batch = tokenizer(part, padding=size > 1, truncation=True, max_length=limit, return_tensors="pt")
            chosen += model(**batch).logits[:, [own[label] for label in rivals]].argmax(1).tolist()
        return [known.get(rivals[index], rivals[index]) for index in chosen]

    return classify


@row_metrics.register("accuracy")
class Accuracy:
    """The mean over label columns of the mean over their labels, as if each label were asked for equally often."""

    def __init__(self, given: MetricInputs) -> None:
        self.given = given
        columns = [name for name, kind in given.kinds.items() if kind == "label"]
        self.labels = {name: own for name in columns if (own := sorted({r[name] for r in given.cells if name in r}))}
        if not self.labels:
            raise GraftError("The metric accuracy needs a label input. Drop it, or make a column one with --kind.")
        self.named = {
            name: pretrained(given.classifier, own, given.claims.labels[name])
            for name, own in self.labels.items()
            if given.classifier
        }
        taught = {name for cells, _ in given.labelled for name in cells}
        if given.labelled and (name := next((name for name in self.labels if name not in taught), None)):
            raise GraftError(f"The table of --classifier has no labels in {name!r}. Give one that has.")

    def counts(self, outputs: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
        written, real = zip(*(self._column(name, outputs, references) for name in self.labels), strict=True)
        self.on_real = self.score(np.concatenate(real, 1).sum(0))
        return np.concatenate(written, 1)

    def _column(
        self, name: str, outputs: Sequence[str], references: Sequence[Sequence[str]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For the outputs and for the first references: each example's hits and tries, label by label."""
        given, labels = self.given, self.labels[name]
        filled = (index for index, cells in enumerate(given.cells) if name in cells)
        rows = sorted(filled, key=lambda index: given.cells[index][name])  # so that each fold has every label
        counts = np.zeros((2, len(outputs), len(labels), 2))
        apart = bool(given.classifier or given.labelled) or len(rows) < 2
        for held in [rows] if apart else filter(None, (rows[fold::FOLDS] for fold in range(FOLDS))):
            if given.classifier:
                classify = self.named[name]
            else:  # without other texts, it learns from the references of the other folds
                others = sorted(set(rows) - set(held)) or rows
                pairs = given.labelled or [(given.cells[index], text) for index in others for text in references[index]]
                known = [(text, cells[name]) for cells, text in pairs if name in cells]
                classify = built_in(*zip(*known, strict=True))
            for own, texts in zip(counts, (outputs, [texts[0] for texts in references]), strict=True):
                for index, label in zip(held, classify([texts[index] for index in held]), strict=True):
                    asked = given.cells[index][name]
                    own[index, labels.index(asked)] = label == asked, 1
        return counts[0].reshape(len(outputs), -1), counts[1].reshape(len(outputs), -1)

    def score(self, sums: np.ndarray) -> float:
        columns = np.split(sums.reshape(-1, 2), np.cumsum([len(own) for own in self.labels.values()])[:-1])
        asked = [own[own[:, 1] > 0] for own in columns]
        return 100 * float(np.mean([np.mean(own[:, 0] / own[:, 1]) for own in asked if len(own)] or [0]))

    def doubts(self, counts: np.ndarray) -> list[str]:
        taught = [cells for cells, _ in self.given.labelled] or self.given.cells
        return [
            f"The classifier saw only one label in {name!r}, so its accuracy says nothing. "
            "Give --classifier a table of real texts with every label."
            for name in self.labels
            if name not in self.named and len({cells[name] for cells in taught if name in cells}) < 2
        ]

    def settings(self) -> dict[str, Any]:
        taught = (
            f"{len(self.given.labelled)} given texts" if self.given.labelled else f"the references, in {FOLDS} folds"
        )
        classifier = self.given.classifier or f"TF-IDF and logistic regression, trained on {taught}"
        return {"classifier": classifier, "columns": list(self.labels), "on_real_texts": self.on_real}
