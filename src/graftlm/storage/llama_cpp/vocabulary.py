"""A tokenizer as llama.cpp stores it, which is by its tokens and by the name of its way to split a text."""

import json
import re
from typing import Any

import regex
from gguf import TokenType

from graftlm.lm.tokenizer import Template
from graftlm.storage.llama_cpp.file import cannot_hold

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
# By llama.cpp's name: the patterns that split a text, one after another.
SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "dbrx": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "tekken": [rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"],
    "gpt-4o": [rf"{_CASED[0]}{_ENDING}?|{_CASED[1]}{_ENDING}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"],
}
PROBE = "name: It's O'Neil'S camelCase (12345.60) 7 up,  two\n\n  spaces!\n/path é猫 £20-25\tend "
SPACE = "▁"


def vocabulary_keys(template: Template, rows: int) -> dict[str, Any]:
    """`rows` is the size of the LM's embedding table, which may be padded."""
    tokenizer = template.tokenizer
    backend = getattr(tokenizer.pretrained, "backend_tokenizer", None)
    described = json.loads(backend.to_str()) if backend else {"model": {}}
    if described["model"].get("type") != "BPE":
        raise cannot_hold(f"a tokenizer that is not BPE, as that of {tokenizer.name} is not,")
    names = {index: token for token, index in tokenizer.pretrained.get_vocab().items()}
    tokens = [names.get(index, f"[PAD{index}]") for index in range(rows)]
    types = [TokenType.NORMAL if index in names else TokenType.UNUSED for index in range(rows)]
    for added in (added for added in described["added_tokens"] if added["id"] < rows):
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in described["model"]["merges"]]
    keys: dict[str, Any] = {"tokens": tokens, "eos_token_id": template.end_token, "add_eos_token": False}
    starts = template.source({})[0][:1] == tokenizer.bos
    keys |= {"add_bos_token": starts, "bos_token_id": tokenizer.bos[0] if starts else template.end_token}
    if "ByteLevel" in json.dumps([described["pre_tokenizer"], described["decoder"]]):
        split = _split_name(backend, tokenizer.name, described["model"].get("ignore_merges", False))
        keys |= {"model": "gpt2", "pre": split, "merges": [" ".join(pair) for pair in merges]}
    else:  # As in SentencePiece, llama.cpp joins the pair whose token has the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        for index, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                types[index] = TokenType.BYTE
            elif types[index] == TokenType.USER_DEFINED:
                tokens[index] = token.replace(SPACE, " ")
        if types.count(TokenType.BYTE) < 128:
            raise cannot_hold(f"a tokenizer that cannot spell every byte, as that of {tokenizer.name} cannot,")
        # llama.cpp puts a space after each special token or after none, so the one that the prompt has decides.
        marker = next((name for name in tokenizer.markers if name in template.frame.opening), "")
        spaced = any(names[token].startswith(SPACE) for token in tokenizer.encode(f"{marker}a", markers=True))
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        keys |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}
    return keys | {"token_type": list(map(int, types))}


def _split_name(backend: Any, name: str, takes_whole_words: bool) -> str:
    """Returns the name of the way that splits a trial text as the tokenizer does."""
    ends = [end for _, (_, end) in backend.pre_tokenizer.pre_tokenize_str(PROBE)]
    wanted = [PROBE[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    for known, patterns in SPLITS.items():
        pieces = [PROBE]
        for pattern in patterns:
            pieces = [part for piece in pieces for part in regex.split(f"({pattern})", piece) if part]
        if pieces == wanted:
            return "llama-bpe" if known == "dbrx" and takes_whole_words else known
    raise cannot_hold(f"the way in which the tokenizer of {name} splits a text")
