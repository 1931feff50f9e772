"""Whether a text quotes a cell, word for word."""

import re

_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+")


def spaced_words(text: str) -> str:
    """Returns a text's words without case, each between spaces. In scripts without spaces, each character is one."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def quotes(text: str, cell: str, min_characters: int = 1) -> bool:
    """Whether the cell's words occur in a row in the text. Fewer than `min_characters` may be there by accident."""
    words = spaced_words(cell)
    return len(words.strip()) >= min_characters and words in spaced_words(text)
