"""What a report opens with: how many texts can be used, beside baselines, and every row that did not pass."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graftlm.core.messages import progress
from graftlm.core.result import FieldText, Problem, ProblemKind, Result
from graftlm.engine.backend import Runtime
from graftlm.evaluation.evaluate import assessment_of
from graftlm.evaluation.faithfulness import is_unchecked
from graftlm.evaluation.fields import record_of, wrong_values
from graftlm.evaluation.metrics import Chrf
from graftlm.evaluation.report import Report, resampled
from graftlm.model.graft import Graft
from graftlm.model.verdicts import Assessor
from graftlm.tables.examples import Example
from graftlm.verdict import fluency

MOST_ROWS = 2000  # Checking is slow, so only this many are checked unless the metric `passed` has done them all.
REAL_TEXTS = 50  # This many of the table's own texts are checked too, for comparison.
FEWEST_COMPARED = 10


@dataclass(frozen=True)
class Overview:
    checked: int
    failed: dict[int, list[Problem]]  # The texts that did not pass, by the example's index.
    is_open: bool  # Whether the texts are of a kind that has no facts to check.
    real: tuple[int, int] | None  # How many of the table's own texts pass, and how many could be checked.
    closeness: dict[str, Any] | None
    pass_means: list[str]

    @property
    def unchecked(self) -> int:
        """The number of texts whose only problem is that they could not be checked."""
        return sum(map(is_unchecked, self.failed.values()))

    @property
    def causes(self) -> list[tuple[tuple[ProblemKind, str | None], int]]:
        """Each kind of problem with its column, and the number of texts that have it. The commonest comes first."""
        each = (dict.fromkeys((p.kind, p.column or p.field) for p in found) for found in self.failed.values())
        return Counter(cause for causes in each for cause in causes).most_common()


def judge(runtime: Runtime, examples: Sequence[Example], report: Report) -> Overview | None:
    """Returns None if the evaluation wrote no texts."""
    if not report.results:
        return None
    model, spec, assessor = runtime.model, runtime.model.spec, runtime.assessor(report.decoding)
    is_asked = spec.task_is_given or "passed" in report["metrics"] or report.decoding.judges
    is_open = spec.few_inputs and spec.codec.is_bare and not is_asked
    count = len(examples) if len(report.assessments) == len(examples) else min(len(examples), MOST_ROWS)
    failed, means = {}, set[str]()
    with progress("Checking", count) as advance:
        for index in range(count):
            example, result = examples[index], report.results[index]
            if is_open:
                found = _plain_faults(model, result)
            else:
                assessment = report.assessments.get(index) or assessment_of(assessor, example.inputs, result)
                found = assessment.problems
                means.add(assessment.pass_means)
            if found := [*found, *wrong_values(spec.fields, result, example.references)]:
                failed[index] = found
            advance()
    real = None if is_open else _real_texts(assessor, examples)
    return Overview(count, failed, is_open, real, _closeness(model, examples, report), sorted(means))


def _plain_faults(model: Graft, result: Result) -> list[Problem]:
    is_cut = result.finish_reason == "length"
    faults = fluency.repeated(result.text, set()) + fluency.unfinished(result.text, model.spec.main_lexicon, is_cut)
    return [*result._broken, *faults]


def _real_texts(assessor: Assessor, examples: Sequence[Example]) -> tuple[int, int]:
    some, found = random.Random(0).sample(range(len(examples)), min(len(examples), REAL_TEXTS)), []
    with progress("Checking the table's own texts", len(some)) as advance:
        for example in (examples[index] for index in some):
            values = assessor.spec.codec.split(example.references[0])
            texts = {name: FieldText(text, probability=1.0) for name, text in values.items()}
            found.append(assessor.texts(example.inputs, texts).problems)
            advance()
    return found.count([]), len(found) - sum(map(is_unchecked, found))


def _closeness(model: Graft, examples: Sequence[Example], report: Report) -> dict[str, Any] | None:
    """Compares the texts' chrF with that of copying the real text of the most similar other row."""
    if len(examples) < 2:
        return None
    some = [examples[index] for index in range(min(len(examples), MOST_ROWS))]
    texts = [record_of(report.results[index], model.spec.fields) for index in range(len(some))]
    others, is_similar = _most_similar([model.columns.evidence(example.inputs) for example in some])
    metric, references = Chrf(), [example.references for example in some]
    ours, copied = (metric.counts(each, references) for each in (texts, [references[other][0] for other in others]))
    low, high = np.percentile(np.subtract(resampled(ours, metric.score), resampled(copied, metric.score)), [2.5, 97.5])
    outcome = "unsure" if len(some) < FEWEST_COMPARED else "better" if low > 0 else "worse" if high < 0 else "alike"
    scores = {"model": metric.score(ours.sum(0)), "baseline": metric.score(copied.sum(0))}
    return scores | {"outcome": outcome, "is_similar": is_similar, "rows": len(some)}


def _most_similar(rows: Sequence[dict[str, str]]) -> tuple[list[int], bool]:
    """Returns another row for each, and whether there was any text to choose it by. Ties are broken at random."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    similarity = np.random.default_rng(0).random((len(rows), len(rows))) * 1e-6
    terms = [[(name, word) for name, cell in row.items() for word in cell.casefold().split()] for row in rows]
    if any(terms):
        vectors = TfidfVectorizer(analyzer=list, sublinear_tf=True).fit_transform(terms)
        similarity += (vectors @ vectors.T).toarray()
    np.fill_diagonal(similarity, -1)
    return similarity.argmax(1).tolist(), any(terms)
