"""Log-probabilities of given texts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs, to_text
from graftlm.core.encoded import fill, in_batches
from graftlm.core.errors import DataError
from graftlm.core.hardware import autocast, fast_dtype, trim_cache
from graftlm.core.messages import progress
from graftlm.core.result import Result
from graftlm.engine.backend import Runtime
from graftlm.engine.budget import Budget, source_slots
from graftlm.engine.results import to_result
from graftlm.engine.runners.native import scoring as native
from graftlm.lm.beginnings import Beginnings
from graftlm.search.interface import Prediction, Targets
from graftlm.search.scoring import CHUNK_LOGITS, log_softmax, require_numbers, token_logprobs
from graftlm.search.search import Hypothesis

BATCH_TOKENS, BATCH_ROWS = 4096, 64
LAYER_FLOATS = 16  # One layer's activations are this many times the LM's width, for each token.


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
    roughly &= not (part or model.lm.quantize)
    reads_once = kernel and not (part or roughly)
    beginnings = runtime.backend.beginnings or Beginnings()

    def score_share(indices: Sequence[int]) -> dict[int, list[list[float]]]:
        found: dict[int, list[list[float]]] = {row: [[]] * len(targets[row]) for row in indices}
        jobs, costs = list[tuple[int, Sequence[int]]](), list[int]()
        for row in filter(found.get, indices):  # Outside of the kernel, each target has a copy of its source's slots.
            numbers = range(len(targets[row]))
            own: list[Sequence[int]] = [numbers] if reads_once else [[number] for number in numbers]
            jobs += [(row, some) for some in own]
            costs += [source_slots(runtime, rows[row]) + max(map(len, targets[row]))] * len(own)

        def score_batch(batch: list[int]) -> None:
            wanted = [(jobs[job][0], number) for job in batch for number in jobs[job][1]]
            examples = {row: example for example, row in enumerate(dict.fromkeys(row for row, _ in wanted))}
            packed = Targets([targets[row][number] for row, number in wanted], [examples[row] for row, _ in wanted])
            with model.running():
                logprobs = _token_logprobs(runtime, [rows[row] for row in examples], packed, part, roughly, beginnings)
            require_numbers(logprobs)
            for (row, number), values in zip(wanted, logprobs.cpu().split(list(map(len, packed.ids))), strict=True):
                found[row][number] = values.tolist()
            trim_cache(model.device)
            advance(len(batch))

        budget = Budget(runtime.backend)
        token = budget.slot + 4 * model.lm.width * (1 if reads_once else LAYER_FLOATS)
        most = BATCH_ROWS * (1 if reads_once else min(filter(None, map(len, found.values())), default=1))
        with progress(title, len(jobs)) as advance:
            if model.lm.is_sharded:  # Every process must make the same passes, whatever memory it has.
                for batch in fill(costs, BATCH_TOKENS, most):
                    score_batch(batch)
            else:
                in_batches(score_batch, costs, min(BATCH_TOKENS, budget.usual // token), most, model.device)
        return found

    scores = runtime.distributed.split_between_processes(range(len(targets)), score_share)
    return [scores[row] for row in range(len(targets))]


def _token_logprobs(
    runtime: Runtime, rows: Sequence[Inputs], targets: Targets, part: str, roughly: bool, beginnings: Beginnings
) -> Tensor:
    model, kernel = runtime.model, runtime.backend.kernel
    batch = model.collate(rows, targets).to(model.device)
    batch = replace(batch, source=replace(batch.source, beginnings=beginnings))
    if kernel and not (part or roughly):
        return native.token_logprobs(kernel, model.method, model.encode(batch), targets)
    if not roughly:
        return model(batch, part)
    with autocast(model.device, torch.bfloat16):
        prediction = model.method.predict(model.encode(batch), targets)
    # The head stays in float32. GPT-2's logits are near -100, where bfloat16 has steps of 0.5.
    features = tuple(each.float() if each.is_floating_point() else each for each in prediction.features)
    return token_logprobs(replace(prediction, features=features), targets, model.lm.vocabulary_size)


def top_logprobs(runtime: Runtime, row: Inputs, ids: Sequence[int], count: int) -> list[list[tuple[int, float]]]:
    """Returns the `count` likeliest tokens' ids, with their log-probabilities, at each token of a text."""
    model, found = runtime.model, []
    with model.running():
        source = replace(model.encode_rows([row]), beginnings=runtime.backend.beginnings)
        targets = Targets([ids], [0])
        size = model.lm.vocabulary_size
        if kernel := runtime.backend.kernel:
            states, places = native.final_states(kernel, model.method, source, targets)
            prediction = Prediction((states[places],), kernel.logprobs)
        else:
            prediction = model.method.predict(source, targets)
        for chunk in zip(*(part.split(max(1, CHUNK_LOGITS // size)) for part in prediction.features), strict=True):
            best = log_softmax(prediction.head(*chunk)).topk(min(count, size))
            pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            found += [list(zip(*pair, strict=True)) for pair in pairs]
    return found


def score_texts(runtime: Runtime, rows: Sequence[Inputs], texts: Sequence[Sequence[str]]) -> list[Result]:
    """Returns a result for each text of each row. A text is scored whole, as the first field and with its end.

    In a record, the tokens of the field's name are left out.
    """
    model, codec, name = runtime.model, runtime.model.spec.codec, runtime.model.spec.target
    start, end = (0, [model.template.end_token]) if codec.is_bare else (len(model.template.around(name)[0]), [])

    def tokens(text: str) -> tuple[int, ...]:
        written = codec.join({name: to_text(text)})
        return (*(model.template.target(written) if written else []), *end)

    targets = [list(map(tokens, row_texts)) for row_texts in texts]
    for number, (row, row_targets) in enumerate(zip(rows, targets, strict=True), 1):
        longest = max(map(len, row_targets), default=0)
        room = model.preprocessor.room(row)
        if longest > room:
            raise DataError(f"A text of row {number} has {longest} tokens, and {room} fit the LM.", "Shorten it.")
    results = [
        to_result(model, [Hypothesis(ids[start:], tuple(logprobs[start:]), 0, "stop")], Decoding(), index)
        for index, scores in enumerate(score_targets(runtime, rows, targets))
        for ids, logprobs in zip(targets[index], scores, strict=True)
    ]
    return [replace(result, text=result.text.rstrip("\n")) for result in results]
