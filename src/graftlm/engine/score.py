"""Log-probabilities of given texts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs, to_text
from graftlm.core.encoded import fill
from graftlm.core.errors import GraftError
from graftlm.core.hardware import autocast, fast_dtype, trim_cache
from graftlm.core.messages import progress
from graftlm.core.records import join_record
from graftlm.core.result import Result
from graftlm.engine.backend import Runtime
from graftlm.engine.results import to_result
from graftlm.engine.runners.native import scoring as native
from graftlm.search.interface import Prediction, Targets
from graftlm.search.scoring import CHUNK_LOGITS, log_softmax, require_numbers, token_logprobs
from graftlm.search.search import Hypothesis

BATCH_TOKENS = 4096
TARGETS_PER_SOURCE = 16  # This many targets go through the model with one copy of their source.


def score_targets(
    runtime: Runtime,
    rows: Sequence[Inputs],
    targets: Sequence[Sequence[Sequence[int]]],
    part: str = "",
    title: str = "Scoring",
    roughly: bool = False,
) -> list[list[list[float]]]:
    """Returns each token's log-probability, for each target of each row. Several processes share the rows out.

    With `roughly`, which suits a mean of many tokens, a float32 LM's blocks run in bfloat16 where that is faster.
    """
    model, kernel = runtime.model, runtime.backend.kernel
    roughly &= model.spec.dtype == "auto" and fast_dtype(model.device) == torch.bfloat16 != model.lm.dtype
    roughly &= not (part or (kernel and kernel.int8))
    reads_once = kernel and not (part or roughly)
    size = max(map(len, targets), default=0) + 1 if reads_once else TARGETS_PER_SOURCE
    jobs = [(row, ids[start : start + size]) for row, ids in enumerate(targets) for start in range(0, len(ids), size)]

    def score_share(indices: Sequence[int]) -> dict[int, list[list[float]]]:
        share, found = [jobs[index] for index in indices], dict[int, Any]()
        sources = [len(model.preprocessor.source(rows[row])[0]) for row, _ in share]
        costs = [
            source + max(map(len, ids)) if reads_once else len(ids) * source + sum(map(len, ids))
            for source, (_, ids) in zip(sources, share, strict=True)
        ]
        with progress(title, len(share)) as advance:
            for batch in fill(costs, BATCH_TOKENS, most=64):
                ids = [target for place in batch for target in share[place][1]]
                packed = Targets(ids, [example for example, place in enumerate(batch) for _ in share[place][1]])
                inputs = [rows[share[place][0]] for place in batch]
                with model.running():
                    logprobs = _token_logprobs(runtime, inputs, packed, part, roughly)
                require_numbers(logprobs)
                for example, values in zip(packed.examples, logprobs.cpu().split(list(map(len, ids))), strict=True):
                    found.setdefault(indices[batch[example]], []).append(values.tolist())
                trim_cache(model.device)
                advance(len(batch))
        return found

    scores: list[list[list[float]]] = [[] for _ in targets]
    for index, values in sorted(runtime.distributed.split_between_processes(range(len(jobs)), score_share).items()):
        scores[jobs[index][0]] += values
    return scores


def _token_logprobs(runtime: Runtime, rows: Sequence[Inputs], targets: Targets, part: str, roughly: bool) -> Tensor:
    model, kernel = runtime.model, runtime.backend.kernel
    if kernel and not (part or roughly):
        return native.token_logprobs(kernel, model.method, model.encode_rows(rows), targets)
    batch = model.collate(rows, targets).to(model.device)
    if not roughly:
        return model(batch, part)
    with autocast(model.device, torch.bfloat16):
        prediction = model.method.predict(model.encode(batch), targets)
    # The head stays in float32. GPT-2's logits are near -100, where bfloat16 has steps of 0.5.
    features = tuple(each.float() if each.is_floating_point() else each for each in prediction.features)
    return token_logprobs(replace(prediction, features=features), targets, model.lm.vocabulary_size)


def _predict(runtime: Runtime, rows: Sequence[Inputs], targets: Targets) -> Prediction:
    method, source = runtime.model.method, runtime.model.encode_rows(rows)
    if kernel := runtime.backend.kernel:
        states, places = native.final_states(kernel, method, source, targets)
        return Prediction((states[places],), kernel.logprobs)
    return method.predict(source, targets)


def top_logprobs(runtime: Runtime, row: Inputs, ids: Sequence[int], count: int) -> list[list[tuple[int, float]]]:
    """Returns the `count` likeliest tokens' ids, with their log-probabilities, at each token of a text."""
    model, found = runtime.model, []
    with model.running():
        prediction, size = _predict(runtime, [row], Targets([ids], [0])), model.lm.vocabulary_size
        for chunk in zip(*(part.split(max(1, CHUNK_LOGITS // size)) for part in prediction.features), strict=True):
            best = log_softmax(prediction.head(*chunk)).topk(min(count, size))
            pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            found += [list(zip(*pair, strict=True)) for pair in pairs]
    return found


def score_texts(runtime: Runtime, rows: Sequence[Inputs], texts: Sequence[Sequence[str]]) -> list[Result]:
    """Returns a result for each text of each row. A text is scored whole, with its end.

    Of several targets, it is scored as the first, and the tokens of that one's name are left out.
    """
    template, preprocessor, fields = runtime.model.template, runtime.model.preprocessor, runtime.model.spec.fields
    fields = [] if runtime.model.spec.codec.is_bare else fields

    def tokens(text: str) -> tuple[int, ...]:
        if fields:
            return tuple(
                template.target(join_record([(fields[0].name, fields[0].fitted(text))], template.frame.fields))
            )
        return (*(template.target(text) if text else []), template.end_token)

    targets = [[tokens(to_text(text)) for text in row_texts] for row_texts in texts]
    for number, (row, row_targets) in enumerate(zip(rows, targets, strict=True), 1):
        longest, room = max(map(len, row_targets), default=0), preprocessor.room(row)
        if longest > room:
            raise GraftError(f"A text of row {number} has {longest} tokens, and {room} fit the LM. Shorten it.")
    start = len(template.around(fields[0].name)[0]) if fields else 0
    results = [
        to_result(runtime.model, [Hypothesis(ids[start:], tuple(logprobs[start:]), 0, "stop")], Decoding(), index)
        for index, scores in enumerate(score_targets(runtime, rows, targets))
        for ids, logprobs in zip(targets[index], scores, strict=True)
    ]
    return [replace(result, text=result.text.rstrip("\n")) for result in results] if fields else results
