"""Log-probabilities of given texts."""

from collections.abc import Sequence
from dataclasses import replace

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs, to_text
from graftlm.core.console import progress
from graftlm.core.distributed import team
from graftlm.core.errors import GraftError
from graftlm.core.result import Result
from graftlm.data.batches import fill
from graftlm.decoding.interface import Targets
from graftlm.decoding.scoring import CHUNK_LOGITS, normalise, require_numbers
from graftlm.inference.generate import to_result
from graftlm.model.graft import Graft

BATCH_TOKENS = 4096
SHARED = 16  # targets that go through the model with one copy of their source


def score_targets(
    model: Graft,
    rows: Sequence[Inputs],
    targets: Sequence[Sequence[Sequence[int]]],
    part: str = "",
    title: str = "Scoring",
) -> list[list[list[float]]]:
    """For each row, for each of its targets, each token's log-probability. Logits are held for one batch."""
    jobs = [(row, start) for row, own in enumerate(targets) for start in range(0, len(own), SHARED)]

    def work(indices: Sequence[int]) -> dict[int, list[list[float]]]:
        own = [(rows[row], targets[row][start : start + SHARED]) for row, start in (jobs[index] for index in indices)]
        return dict(zip(indices, _score(model, own, part, title), strict=True))

    scores: list[list[list[float]]] = [[] for _ in targets]
    for index, found in sorted(team().share(range(len(jobs)), work).items()):
        scores[jobs[index][0]] += found
    return scores


def _score(
    model: Graft, jobs: Sequence[tuple[Inputs, Sequence[Sequence[int]]]], part: str, title: str
) -> list[list[list[float]]]:
    costs = [len(own) * len(model.preprocessor.source(row)[0]) + sum(map(len, own)) for row, own in jobs]
    scores: list[list[list[float]]] = [[] for _ in jobs]
    with progress(title, sum(costs)) as advance:
        for batch in fill(costs, BATCH_TOKENS, most=64):
            ids = [own for index in batch for own in jobs[index][1]]
            examples = [place for place, index in enumerate(batch) for _ in jobs[index][1]]
            with model.running():
                logprobs = model([jobs[index][0] for index in batch], Targets(ids, examples), part)
            require_numbers(logprobs)
            for place, values in zip(examples, logprobs.cpu().split(list(map(len, ids))), strict=True):
                scores[batch[place]].append(values.tolist())
            advance(sum(costs[index] for index in batch))
    return scores


def likeliest(model: Graft, row: Inputs, ids: Sequence[int], count: int) -> list[list[tuple[str, float]]]:
    """At each token of a text, the `count` likeliest tokens with their log-probabilities."""
    found, size = [], max(1, CHUNK_LOGITS // model.lm.vocabulary_size)
    with model.running():
        prediction = model.method.predict(model.source([row]), Targets([ids], [0]))
        for features in zip(*(own.split(size) for own in prediction.features), strict=True):
            best = normalise(prediction.head(*features)).topk(min(count, model.lm.vocabulary_size))
            spellings = map(model.template.tokenizer.token_texts, best.indices.tolist())
            found += [list(zip(*pair, strict=True)) for pair in zip(spellings, best.values.tolist(), strict=True)]
    return found


def score_texts(model: Graft, rows: Sequence[Inputs], texts: Sequence[Sequence[str]]) -> list[Result]:
    """A result for each of each row's texts, which are scored whole, with the end token."""
    template, preprocessor = model.template, model.preprocessor
    targets = [
        [[*(template.target(to_text(text)) if text.strip() else []), template.end_token] for text in own]
        for own in texts
    ]
    for number, (row, own) in enumerate(zip(rows, targets, strict=True), 1):
        longest, room = max(map(len, own), default=0), preprocessor.room(len(preprocessor.source(row)[0]))
        if longest > room:
            raise GraftError(f"A text of row {number} has {longest} tokens, and {room} fit the LM. Shorten it.")
    return [
        replace(to_result(model, ids, logprobs, "stop", Decoding()), row=index)
        for index, own in enumerate(zip(targets, score_targets(model, rows, targets), strict=True))
        for ids, logprobs in zip(*own, strict=True)
    ]
