"""Guesses a text's next tokens for speculative decoding, from its own row and from texts that were finished before.

Each guess has a kind, such as a match of two tokens in the row. How often each kind came true so far is its chance,
so drafts get longer where they hit, and stop where they miss.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

ROW_ORDER, TEXTS_ORDER = 3, 4  # The longest contexts that are matched in the row, and in the finished texts.
MOST_TOKENS = 11  # The longest draft.
MOST_FOLLOWERS = 12  # A context keeps this many of the tokens that followed it.
MOST_CONTEXTS = 100_000  # The finished texts are forgotten at this size, which is about 30 MB.
DECAY = 0.995  # What is left of a kind's record after each of its guesses.
NGram = tuple[int, ...]
Guess = tuple[int, Hashable]  # A token, and the kind of the guess.


class Drafter:
    """What the drafts of several texts have in common."""

    def __init__(self, remembers: bool) -> None:
        """Unless it `remembers` finished texts, a draft comes only from its own row."""
        self.remembers = remembers
        self.followers: dict[NGram, dict[int, int]] = {}
        self.written, self.copied = Counter[int](), Counter[int]()  # How often a token came, and was in its row.
        self._records: dict[Hashable, tuple[float, float]] = {}  # The hits and guesses of each kind.

    def chance(self, kind: Hashable) -> float:
        hits, guesses = self._records.get(kind, (0, 0))
        return (hits + 0.7) / (guesses + 2)

    def record(self, kind: Hashable, hit: bool) -> None:
        hits, guesses = self._records.get(kind, (0, 0))
        self._records[kind] = DECAY * hits + hit, DECAY * guesses + 1

    def remember(self, ids: Sequence[int], start: int, in_row: frozenset[int]) -> None:
        """Takes a row's tokens, whose text begins at `start`."""
        if len(self.followers) > MOST_CONTEXTS:
            self.followers.clear()
        for end in range(start, len(ids)):
            token = ids[end]
            self.written[token] += 1
            self.copied[token] += token in in_row
            for first in range(max(start - 1, end - TEXTS_ORDER), end):
                counts = self.followers.setdefault(tuple(ids[first:end]), {})
                if token not in counts and len(counts) == MOST_FOLLOWERS:
                    del counts[min(counts, key=counts.__getitem__)]
                counts[token] = counts.get(token, 0) + 1

    def guess(self, tail: NGram, in_row: frozenset[int]) -> Guess | None:
        """Returns what mostly followed the longest known context. A token that texts copy must be in this row too."""
        for size in range(len(tail), 0, -1):
            weights = {
                token: count * (1 if token in in_row else 1 - self.copied[token] / (self.written[token] + 0.2))
                for token, count in self.followers.get(tail[-size:], {}).items()
            }
            if weights and weights[best := max(weights, key=weights.__getitem__)] > 0.5:
                return best, ("texts", size, int(5 * weights[best] / (sum(weights.values()) + 0.5)))
        return None


class Draft:
    """One text as it grows."""

    def __init__(self, drafter: Drafter, row: Sequence[int]) -> None:
        """`row` has the tokens before the first that will be appended, which is the last of the cue."""
        self.drafter = drafter
        self.ids = list(row)
        self.start = len(row) + 1
        self.in_row = frozenset(row)
        self._after: dict[NGram, int] = {}  # The place that follows each context, where that came last.
        self._indexed = 0

    def append(self, token: int, recorded: bool) -> None:
        """If it is `recorded`, the guesses for this token count towards their kinds' chances, drafted or not."""
        if recorded and len(self.ids) >= self.start:
            for guessed, kind in self._guesses(tuple(self.ids[-TEXTS_ORDER:])):
                self.drafter.record(kind, guessed == token)
        self.ids.append(token)

    def propose(self, most: int, least_chance: float) -> list[int]:
        """Returns up to `most` tokens, as far as all of them together have at least that chance."""
        tail = tuple(self.ids[-TEXTS_ORDER:])
        chance = 1.0
        tokens = list[int]()
        while len(tokens) < min(most, MOST_TOKENS) and (guesses := self._guesses(tail)):
            token, kind = max(guesses, key=lambda guess: self.drafter.chance(guess[1]))
            if (chance := chance * self.drafter.chance(kind)) < least_chance:
                break
            tokens.append(token)
            tail = (*tail, token)[-TEXTS_ORDER:]
        return tokens

    def finish(self) -> None:
        if self.drafter.remembers:
            self.drafter.remember(self.ids, self.start, self.in_row)

    def _guesses(self, tail: NGram) -> list[Guess]:
        own = self._own_guess(tail)
        others = self.drafter.guess(tail, self.in_row)
        if own and others:
            return [(token, (kind, own[0] == others[0])) for token, kind in (own, others)]
        return [guess for guess in (own, others) if guess]

    def _own_guess(self, tail: NGram) -> Guess | None:
        for end in range(self._indexed, len(self.ids)):
            self._after |= {tuple(self.ids[first:end]): end for first in range(max(0, end - ROW_ORDER), end)}
        self._indexed = len(self.ids)
        for size in range(min(ROW_ORDER, len(tail)), 0, -1):
            if (place := self._after.get(tail[-size:])) is not None:
                token = self.ids[place]
                return token, ("row", size, place < self.start, self.drafter.written[token] > 0)
        return None
