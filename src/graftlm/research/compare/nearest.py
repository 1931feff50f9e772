"""The floor that learns nothing: each row gets the text of the training row with the most similar inputs."""

from collections.abc import Sequence

import numpy as np
import torch

from graftlm.core.cells import Inputs
from graftlm.core.messages import progress
from graftlm.model.columns import Columns
from graftlm.tables.examples import Example

WIDTH, BATCH_ROWS = 256, 256


def nearest_texts(columns: Columns, train: Sequence[Example], rows: Sequence[Inputs], seed: int) -> list[str]:
    """Each column adds a similarity of up to 1. A tie, as between rows with one label, is broken at random."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.utils.extmath import safe_sparse_dot

    all_rows, size = [*(example.inputs for example in train), *rows], len(train)
    features, numbers = [], []
    for spec, (_, encoder) in zip(columns.specs(), columns, strict=True):
        if encoder.values_are == "number":
            numbers.append(np.array([float(row.get(spec.name, "nan")) for row in all_rows]) / encoder.stats["scale"])
        elif encoder.has_text_form:
            texts = [encoder.to_text(row[spec.name]) if spec.name in row else "" for row in all_rows]
            is_label = spec.name in columns.labels
            terms = {"analyzer": lambda text: [text]} if is_label else {"token_pattern": r"\w+|\S|^$"}
            features.append(TfidfVectorizer(**terms, sublinear_tf=True).fit(texts[:size]).transform(texts))
        else:
            features.append(_projected(Columns([spec]), all_rows, size, seed))
    rng, texts = np.random.default_rng(seed), []
    for start in range(size, len(all_rows), BATCH_ROWS):
        part = slice(start, start + BATCH_ROWS)
        similarity = rng.random((len(all_rows[part]), size)) * 1e-6
        for matrix in features:
            similarity += safe_sparse_dot(matrix[part], matrix[:size].T, dense_output=True)
        for values in numbers:
            similarity += np.nan_to_num(np.exp(-np.abs(values[part, None] - values[:size])))
        texts += [train[index].references[0] for index in similarity.argmax(1)]
    return texts


@torch.no_grad()
def _projected(column: Columns, rows: Sequence[Inputs], size: int, seed: int) -> np.ndarray:
    """Returns each row's mean vector from the untrained encoder, which is a random projection of its features."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        column.build(WIDTH)
    column.eval().prepare(rows)
    column.calibrate(rows[:size])
    means, filled = torch.zeros(len(rows), WIDTH), torch.tensor([column.names[0] in row for row in rows])
    with progress("Comparing inputs", len(rows)) as advance:
        for index, row in enumerate(rows):
            for vectors in column.vectors(row).values():
                means[index] = vectors.mean(0)
            advance()
    centred = (means - means[:size][filled[:size]].mean(0).nan_to_num()) * filled[:, None]
    return torch.nn.functional.normalize(centred, dim=1).numpy()
