"""LAMBADA (Paperno et al. 2016): an LM's guess at each passage's last word, by the three protocols in use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor

from graftlm.config.settings import Reading
from graftlm.core.encoded import fill, pad_ids
from graftlm.core.errors import DataError, ResourceError, reworded
from graftlm.core.hardware import choose_device
from graftlm.core.messages import progress
from graftlm.core.pretrained import Reference
from graftlm.evaluation.evaluate import perplexity
from graftlm.evaluation.metrics import percentage
from graftlm.evaluation.report import Report
from graftlm.lm.causal import LanguageModel
from graftlm.lm.incremental import start_decoding
from graftlm.lm.probe import load_lm
from graftlm.lm.tokenizer import Tokenizer
from graftlm.model.graft import lm_dtype
from graftlm.search.scoring import log_softmax, require_numbers
from graftlm.tables.recipe import PLAIN
from graftlm.tables.shaping import open_table
from graftlm.tables.values.texts import target_texts

REPOSITORY, FILE = "EleutherAI/lambada_openai", "data/lambada_test_en.jsonl"
GREEDY_TOKENS, BATCH_TOKENS = 6, 4096
METRICS = dict.fromkeys(("strict", "last_token", "stop_word_filter"), percentage) | {"last_word_perplexity": perplexity}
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


@dataclass(frozen=True)
class Passage:
    context: list[int]  # The tokens before the last space.
    ending: list[int]  # The tokens after them.
    prompt: list[int]  # The tokens before `word`. They are `context`, unless a mark such as a quote comes between.
    word: str


def run_lambada(name: str, data: str | None, device_name: str) -> dict[str, Any]:
    device, table = choose_device(device_name), open_table(data or _fetch(), Reading(), ["text"], PLAIN, split="test")
    cells = target_texts(table, table.find("text"), strip=False)
    if not (texts := [(text, table.where(index)) for index, cell in enumerate(cells) for text in cell]):
        raise DataError(f"{table.name} has no passage in its column 'text'.", "Give LAMBADA's test file.")
    reference = Reference(name).pinned()
    tokenizer, dtype = Tokenizer(reference), lm_dtype("auto", "full", reference, device)
    lm = load_lm(reference, tokenizer.size, dtype, device, embeddings=True)
    passages = [_tokenize(tokenizer, text, place, lm.context) for text, place in texts]
    tokens = tokenizer.token_texts(range(lm.vocabulary_size))
    barred = torch.tensor([token.strip() in STOP_WORDS for token in tokens], device=lm.device)
    scores = np.zeros((len(passages), len(METRICS)))
    with progress("Reading passages", len(passages)) as advance, torch.inference_mode():
        for indices in fill([len(passage.context) for passage in passages], BATCH_TOKENS):
            batch = [passages[index] for index in indices]
            scores[indices] = list(_score_endings(lm, batch, tokens, barred))
            if hopeful := [index for index in indices if scores[index, 2]]:
                scores[hopeful, 2] = _guess_words(lm, tokenizer, [passages[index] for index in hopeful], barred)
            advance(len(batch))
    report = Report(len(passages))
    for (metric, score), values in zip(METRICS.items(), scores.T, strict=True):
        report.record("metrics", metric, np.c_[values, np.ones(len(values))], score)
    report["settings"] |= {"lm": name, "revision": reference.revision}
    return dict(report)


def _tokenize(tokenizer: Tokenizer, text: str, place: str, positions: int) -> Passage:
    if " " not in text:
        raise DataError(f"{place}: a passage needs words before its last one.", "Correct or remove the row.")
    before, word = text.rpartition(" ")[0], _WORD.findall(text)[-1]
    context, whole = tokenizer.bos + tokenizer.encode(before), tokenizer.bos + tokenizer.encode(text)
    ending = whole[len(context) :] if whole[: len(context)] == context else tokenizer.encode(text[len(before) :])
    prompt = tokenizer.bos + tokenizer.encode(text.removesuffix(word).rstrip())
    if max(len(context) + len(ending), len(prompt) + GREEDY_TOKENS) > positions:
        raise DataError(f"{place}: the passage does not fit the LM's {positions} positions.", "Shorten or remove it.")
    return Passage(context, ending, prompt, word)


def _score_endings(
    lm: LanguageModel, passages: Sequence[Passage], tokens: Sequence[str], barred: Tensor
) -> Iterator[tuple[bool, bool, bool, float]]:
    """Yields each passage's `METRICS`. The third says only whether a guess may be right, going by its first token."""
    ids, mask = pad_ids([passage.context + passage.ending[:-1] for passage in passages], lm.device)
    for passage, hidden in zip(passages, lm(ids, mask).split(mask.sum(1).tolist()), strict=True):
        logprobs, ending = log_softmax(lm.logits(hidden[len(passage.context) - 1 :])), ids.new_tensor(passage.ending)
        require_numbers(logprobs)
        right = (logprobs.argmax(1) == ending).tolist()
        first = tokens[int(logprobs[0].masked_fill(barred, -torch.inf).argmax())].lower().strip().rstrip("\ufffd")
        hopeful = passage.prompt != passage.context or passage.word.lower().startswith(first[: len(passage.word)])
        yield all(right), right[-1], hopeful, -logprobs.gather(1, ending[:, None]).sum().item()


def _guess_words(lm: LanguageModel, tokenizer: Tokenizer, passages: Sequence[Passage], barred: Tensor) -> list[bool]:
    """Returns whether greedy search, without the `barred` tokens, starts with each passage's last word."""
    ids, mask = pad_ids([passage.prompt for passage in passages], lm.device)
    rows, tokens = start_decoding(lm, lm.embed(ids), mask, GREEDY_TOKENS), list[Tensor]()
    for _ in range(GREEDY_TOKENS):
        if tokens:
            rows.step(tokens[-1])
        tokens.append(lm.logits(rows.hidden).masked_fill(barred, -torch.inf).argmax(1))
    guesses = [tokenizer.decode(guess, markers=True).lower() for guess in torch.stack(tokens, 1).tolist()]
    return [_WORD.findall(guess)[:1] == [p.word.lower()] for guess, p in zip(guesses, passages, strict=True)]


def _fetch() -> str:
    from huggingface_hub import hf_hub_download

    fix = "Give a copy with --data: a table with a passage in each cell of the column 'text'."
    # The Hub client's errors share no base class.
    with reworded(ResourceError, f"Cannot fetch {FILE} of the data set {REPOSITORY}", fix, Exception):
        return hf_hub_download(REPOSITORY, FILE, repo_type="dataset")
