"""LAMBADA (Paperno et al. 2016): an LM's guess at each passage's last word, by the three protocols in use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor

from graftlm.config.training import Reading
from graftlm.core.console import progress
from graftlm.core.encoded import pad_ids
from graftlm.core.errors import GraftError, first_line
from graftlm.core.hardware import choose_device
from graftlm.core.pretrained import Reference
from graftlm.data.batches import fill
from graftlm.data.targets import target_texts
from graftlm.decoding.scoring import normalise, require_numbers
from graftlm.evaluation.likelihood import perplexity
from graftlm.evaluation.metrics import percentage
from graftlm.evaluation.report import Report
from graftlm.lm.causal import LanguageModel
from graftlm.lm.continuation import continue_after
from graftlm.lm.probe import load_lm
from graftlm.lm.tokenizer import Tokenizer
from graftlm.model.graft import lm_dtype
from graftlm.model.parsing import open_table

GREEDY_TOKENS, BATCH_TOKENS = 6, 4096
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+|\S")
# NLTK's English list, before it gained contractions.
STOP_WORDS = frozenset(
    """a about above after again against all am an and any are as at be because been before being below between both but
    by can did do does doing don down during each few for from further had has have having he her here hers herself him
    himself his how i if in into is it its itself just me more most my myself no nor not now of off on once only or
    other our ours ourselves out over own s same she should so some such t than that the their theirs them themselves
    then there these they this those through to too under until up very was we were what when where which while who
    whom why will with you your yours yourself yourselves""".split()  # noqa: SIM905
)


@dataclass
class Run:
    """One reading of a passage's start. One row follows the true ending, and another guesses."""

    passage: int
    context: list[int]
    ending: list[int]  # empty if this run only guesses
    word: str | None  # None if it only follows


def _runs(tokenizer: Tokenizer, index: int, text: str) -> list[Run]:
    """The last word starts after the last space, or for guessing, after any mark. Mostly the two agree."""
    before, word = text.rpartition(" ")[0], _WORD.findall(text)[-1]
    context, whole, guessed = (
        tokenizer.bos + tokenizer.encode(own) for own in (before, text, text.removesuffix(word).rstrip())
    )
    ending = whole[len(context) :] if whole[: len(context)] == context else tokenizer.encode(text[len(before) :])
    if guessed == context:
        return [Run(index, context, ending, word)]
    return [Run(index, context, ending, None), Run(index, guessed, [], word)]


def score_lambada(lm: LanguageModel, tokenizer: Tokenizer, passages: Sequence[tuple[str, str]]) -> Report:
    """`passages` are texts with their places."""
    runs = []
    for index, (text, place) in enumerate(passages):
        if " " not in text:
            raise GraftError(f"{place}: a passage needs words before its last one. Correct or remove the row.")
        runs += _runs(tokenizer, index, text)
        if len(runs[-1].context) + max(GREEDY_TOKENS, *(len(run.ending) for run in runs[-2:])) > lm.context:
            raise GraftError(
                f"{place}: the passage does not fit the LM's {lm.context} positions. Shorten or remove it."
            )
    spellings = tokenizer.token_texts(range(lm.vocabulary_size))
    stops = torch.tensor([piece.strip() in STOP_WORDS for piece in spellings], device=lm.device)
    table = np.zeros((len(passages), 4))  # the whole word is right, its last token, the guess; and the word's loss
    with progress("Reading passages", len(runs)) as advance, torch.inference_mode():
        for batch in fill([len(run.context) for run in runs], BATCH_TOKENS):
            _score(lm, tokenizer, [runs[index] for index in batch], stops, table)
            advance(len(batch))
    report = Report(len(passages))
    for column, name in enumerate(("strict", "last_token", "stop_word_filter")):
        report.record("metrics", name, np.c_[table[:, column], np.ones(len(table))], percentage)
    losses = np.c_[table[:, 3], np.ones(len(table))]
    report.record("metrics", "last_word_perplexity", losses, perplexity)
    return report


def _score(lm: LanguageModel, tokenizer: Tokenizer, runs: list[Run], stops: Tensor, table: np.ndarray) -> None:
    ids, mask = pad_ids([run.context for run in runs], lm.device)
    rows = continue_after(lm, lm.embed(ids), mask, max(GREEDY_TOKENS, *(len(run.ending) for run in runs)))
    guesses: dict[int, list[int]] = {index: [] for index in range(len(runs))}  # of the runs that go on
    table[[run.passage for run in runs if run.ending], 0] = 1
    for step in range(lm.context):
        logprobs = normalise(lm.logits(rows.hidden)).unflatten(0, (len(guesses), -1))
        require_numbers(logprobs)
        best, free = (
            logprobs[:, 0].argmax(1).tolist(),
            logprobs[:, -1].masked_fill(stops, -torch.inf).argmax(1).tolist(),
        )
        kept, tokens = [], []
        for place, index in enumerate(list(guesses)):
            run, own = runs[index], table[runs[index].passage]
            if step < len(run.ending):
                right = best[place] == run.ending[step]
                own[:2], own[3] = (own[0] * right, right), own[3] - float(logprobs[place, 0, run.ending[step]])
            if run.word:
                guesses[index].append(free[place])
                text, word = tokenizer.decode(guesses[index], markers=True).lower().lstrip(), run.word.lower()
                own[2] = _WORD.findall(text)[:1] == [word]
                # The guess is settled once its first word has ended, or has gone wrong.
                if step + 1 == GREEDY_TOKENS or not word.startswith(text.rstrip("\ufffd")):
                    run.word = None
            if run.word or step + 1 < len(run.ending):
                kept.append([place * logprobs.shape[1], (place + 1) * logprobs.shape[1] - 1])
                tokens += [run.ending[step] if step < len(run.ending) else 0, free[place]]
            else:
                del guesses[index]
        if not kept:
            return
        rows.select(ids.new_tensor(kept))
        rows.step(ids.new_tensor(tokens))


REPOSITORY, FILE = "EleutherAI/lambada_openai", "data/lambada_test_en.jsonl"


def run_lambada(name: str, data: str | None, device_name: str) -> dict[str, Any]:
    device, table = choose_device(device_name), open_table(data or _fetch(), Reading(), ["text"])
    texts = target_texts(table, table.find("text"), strip=False)
    if not (passages := [(text, table.where(index)) for index, own in enumerate(texts) for text in own]):
        raise GraftError(f"{table.name} has no passage in its column 'text'. Give LAMBADA's test file.")
    reference = Reference(name).pinned()
    tokenizer, dtype = Tokenizer(reference), lm_dtype("auto", "full", reference, device)
    report = score_lambada(load_lm(reference, tokenizer.size, dtype, device, embeddings=True), tokenizer, passages)
    report["settings"] |= {"lm": name, "revision": reference.revision}
    return dict(report)


def _fetch() -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(REPOSITORY, FILE, repo_type="dataset")
    except Exception as error:  # the hub client's errors share no base class
        raise GraftError(
            f"Cannot fetch {FILE} of the data set {REPOSITORY}: {first_line(error).rstrip('.')}. "
            "Give a copy with --data: a table with a passage in each cell of the column 'text'."
        ) from error
