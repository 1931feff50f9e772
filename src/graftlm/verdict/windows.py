"""Cuts long evidence into what a judge can read at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from graftlm.facts.words import stems
from graftlm.verdict.judges.base import TextJudge

NEIGHBOUR = 0.3  # A passage gets this share of its neighbours' likeness, since they tell what its pronouns mean.
PASSAGE_SHARE = 4  # A passage is divided until it takes at most a quarter of a window.


class Windows:
    def __init__(self, passages: Iterable[str], judge: TextJudge) -> None:
        self.judge = judge
        measured = [piece for passage in passages for piece in self._pieces(passage)]
        self.passages, self.lengths = [text for text, _ in measured], [length for _, length in measured]
        self.having: dict[str, list[int]] = defaultdict(list)
        for index, passage in enumerate(self.passages):
            for stem in stems(passage):
                self.having[stem].append(index)

    def _pieces(self, passage: str) -> list[tuple[str, int]]:
        if (length := self.judge.length(passage)) <= self.judge.capacity // PASSAGE_SHARE or len(passage) < 4:
            return [(passage, length)]
        middle = len(passage) // 2
        middle = max(passage.rfind(" ", middle // 2, middle), 0) or middle
        return self._pieces(passage[:middle]) + self._pieces(passage[middle:])

    def __call__(self, claim: str, most: int | None = None) -> Iterator[str]:
        """Yields all of the evidence, in windows that fit beside the claim, or that are at `most` so long.

        The first window has the passages that are most like the claim, from anywhere. Each keeps their order.
        """
        room = min(self.judge.capacity - self.judge.length(claim), most or self.judge.capacity)
        unread = self._ranked(claim)
        while unread:
            chosen, later, free = list[int](), list[int](), room
            for index in unread:
                if self.lengths[index] <= free or not chosen:
                    chosen.append(index)
                    free -= self.lengths[index]
                else:
                    later.append(index)
            yield "".join(self.passages[index] for index in sorted(chosen)).strip()
            unread = later

    def _ranked(self, claim: str) -> list[int]:
        """A word that many passages have counts less."""
        likeness = [0.0] * len(self.passages)
        for stem in sorted(stems(claim) & self.having.keys()):
            for index in self.having[stem]:
                likeness[index] += 1 / len(self.having[stem])
        near = [own + NEIGHBOUR * max(likeness[max(0, at - 1) : at + 2]) for at, own in enumerate(likeness)]
        return sorted(range(len(near)), key=lambda index: -near[index])
