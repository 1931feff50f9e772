"""A picture of which source words and image regions each word of a text attended to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftlm.core.cells import Inputs
from graftlm.core.console import shorten
from graftlm.core.sequences import word_numbers, words_of
from graftlm.data.media.pictures import Pictures
from graftlm.decoding.interface import Targets
from graftlm.evaluation.pages.cells import picture_address
from graftlm.evaluation.pages.html import Markup, joined, tag
from graftlm.model.graft import Graft

MOST_WORDS, MOST_SOURCE_WORDS = 40, 150
CELL, MARGIN, SIDE = 16, 96, 84  # pixels


def _by_word(pieces: Sequence[str], weights: Tensor) -> tuple[list[str], Tensor]:
    """Tokens' rows added up for each word. White space is left out."""
    numbers = word_numbers(pieces)
    words = ["".join(pieces[index] for index in own) for own in words_of(pieces)]
    sums = weights.new_zeros(len(words), weights.shape[1]).index_add(
        0, torch.tensor(numbers, dtype=torch.long), weights
    )
    kept = [index for index, word in enumerate(words) if word.strip()]
    return [words[index].strip() for index in kept], sums[kept]


def attention_picture(model: Graft, row: Inputs, text: str, name: str) -> Markup | None:
    """`name` is unique on the page. None without attention over the source, or without parts to tell apart in it."""
    to_text = model.template.tokenizer.token_texts
    whole = model.template.target(text)
    ids = whole[: min(4 * MOST_WORDS, model.preprocessor.room(len(model.preprocessor.source(row)[0])))]
    with model.running():
        source = model.source([row])
        weights = model.method.attention(source, Targets([ids], [0])) if text and row else None
        sizes = {column: len(own) for column, own in model.columns.vectors(row).items()}
    if weights is None:
        return None
    words, weights = _by_word(to_text(ids), weights.float().cpu())
    shortened = len(ids) < len(whole) or len(words) > MOST_WORDS
    words, weights = words[:MOST_WORDS], weights[:MOST_WORDS]
    # An LM parks attention that it has no use for on the first token. That is BOS, or else part of a column's name.
    start = max(1, source.bos_length)
    labels, shares = _by_word(to_text(source.bodies[0][start:]), weights[:, start : len(source.bodies[0])].T)
    cut = len(labels) > MOST_SOURCE_WORDS
    labels, parts, regions = labels[:MOST_SOURCE_WORDS], [shares[:MOST_SOURCE_WORDS].T], []
    first = weights.shape[1] - (source.vectors.mask.shape[1] if source.vectors else 0)
    for index, (column, size) in enumerate(sizes.items()):
        own, first = weights[:, first : first + size], first + size
        labels, parts = [*labels, f"[{column}]"], [*parts, own.sum(1, keepdim=True)]
        if isinstance(value := row[column], Pictures):
            for number, (item, cells) in enumerate(zip(value.items, own.chunk(len(value.items), 1), strict=True)):
                regions.append(_regions(f"{name}-{index}-{number}", picture_address(item), words, cells))
    caption = "Attention, summed over layers and heads. Each word is shaded by its own greatest share."
    caption += f" Only the first {MOST_SOURCE_WORDS} words of the source are shown." * cut
    caption += f" Only the first {len(words)} words of the text are shown." * shortened
    grid = _grid(words, labels, torch.cat(parts, 1)) if len(labels) > 1 else None
    return joined([tag("p", tag("small", caption)), grid, regions]) if grid or any(regions) else None


def _shades(weights: Tensor) -> list[list[float]]:
    return (weights / weights.amax(1, keepdim=True).clamp(min=1e-30)).round(decimals=2).tolist()


def _grid(words: Sequence[str], labels: Sequence[str], weights: Tensor) -> Markup:
    parts = [
        tag("text", shorten(label, 14), transform=f"translate({MARGIN + CELL * x + 12} {MARGIN - 4}) rotate(-60)")
        for x, label in enumerate(labels)
    ]
    for y, (word, shades) in enumerate(zip(words, _shades(weights), strict=True)):
        top = MARGIN + CELL * y
        parts.append(tag("text", shorten(word, 14), x=MARGIN - 6, y=top + 12, text_anchor="end"))
        parts += [
            tag(
                "rect",
                x=MARGIN + CELL * x,
                y=top,
                width=CELL - 1,
                height=CELL - 1,
                opacity=f"{shade:.2f}",
                fill="#1f6fb4",
            )
            for x, shade in enumerate(shades)
            if shade >= 0.03
        ]
    size = {"width": MARGIN + CELL * len(labels) + 48, "height": MARGIN + CELL * len(words)}
    return tag("div", tag("svg", parts, role="img", aria_label="Attention by word", **size), class_="wide", tabindex=0)


def _regions(name: str, address: str, words: Sequence[str], weights: Tensor) -> Markup:
    """An image's vectors are any class token, and then a square of cells."""
    side = int(weights.shape[1] ** 0.5)
    if side < 2:
        return Markup()
    # Most encoders see only the middle square of a picture.
    image = tag("image", id=name, href=address, width=SIDE, height=SIDE, preserveAspectRatio="xMidYMid slice")
    figures, step = [tag("svg", tag("defs", image), width=0, height=0)], SIDE / side
    for word, shades in zip(words, _shades(weights[:, -side * side :]), strict=True):
        veils = [
            tag(
                "rect",
                x=i % side * step,
                y=i // side * step,
                width=step,
                height=step,
                opacity=f"{0.85 * (1 - own):.2f}",
            )
            for i, own in enumerate(shades)
        ]
        picture = tag("svg", tag("use", href=f"#{name}"), veils, width=SIDE, height=SIDE, role="img", aria_label=word)
        figures.append(tag("figure", picture, tag("figcaption", shorten(word, 12))))
    return tag("div", figures)
