"""Says which tokens may follow a text, for one row. It knows nothing of the scores or the search.

A grammar or a list of labels bars tokens in bulk. Lengths and phrases are checked token by token, among the few that
a search wants, since a grammar that counted characters and tracked phrases at once would be far too large.
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import takewhile

from graftlm.core.sentences import sentence_ends
from graftlm.core.sequences import overlap_length, shared_length
from graftlm.facts.words import ends_with_mark
from graftlm.search.constraints.bans import IS_UNSPACED, folded, is_short_word
from graftlm.search.constraints.grammar import Cursor, Vocabulary
from graftlm.search.constraints.parts import Part, Tokens


class Objection(Enum):
    BARRED = 1  # Any other token will do.
    DOOMED = 2  # The text is too long, or ends without a phrase. A much less likely token would only spoil it.


@dataclass(slots=True)
class State:
    """A text so far."""

    ids: Tokens = ()
    ends: Tokens = ()  # The number of tokens up to the end of each finished part.
    text: str = ""  # Of the part that is being written.
    pending: bytes = b""  # The start of a character.
    safe: int = 0  # The number of tokens up to the part's last sentence after which it could have ended, or 0.
    end_logprob: float | None = None  # That of the end token there.
    forced: Tokens | None = None


@dataclass(frozen=True)
class Written:
    part: Part
    text: str
    tokens: slice
    is_whole: bool


class Guide:
    def __init__(
        self, parts: Sequence[Part], vocabulary: Vocabulary, pinned: Tokens = (), hedges: bool = False
    ) -> None:
        """Every text starts with the `pinned` tokens. With `hedges`, some beams are kept for a sentence that ends."""
        self.parts, self.vocabulary, self.pinned, self.hedges = parts, vocabulary, pinned, hedges
        self.end_token = vocabulary.end_token
        self.may_fail = any(part.may_fail for part in parts)
        self.stuck: dict[Tokens, State] = {}  # The texts that were ended because they were doomed.
        self._cursors: dict[int, Cursor] = {}
        self._phrases = [[_with_space(phrase) for phrase in part.rules.phrases] for part in parts]
        # A grammar or a required phrase may need a longer word that starts with a banned one.
        self._words = [
            {folded(word) for word in part.rules.ban if is_short_word(word) and not part.grammar}
            - {
                word
                for word in map(folded, part.rules.ban)
                if any(word in folded(other) for other in part.rules.require)
            }
            for part in parts
        ]
        self._windows = [4 * max(map(len, part.rules.ban), default=0) + 16 for part in parts]

    def part(self, state: State) -> Part | None:
        return self.parts[len(state.ends)] if len(state.ends) < len(self.parts) else None

    def start(self, state: State, index: int | None = None) -> int:
        """Returns the number of tokens before a part's value, by default of the part that is being written."""
        index = len(state.ends) if index is None else index
        return (state.ends[index - 1] if index else 0) + len(self.parts[index].opening)

    def cursor(self, state: State) -> tuple[Cursor, Tokens]:
        if (index := len(state.ends)) not in self._cursors:
            self._cursors[index] = Cursor(self.vocabulary, self.parts[index].grammar)
        return self._cursors[index], state.ids[self.start(state) :]

    def _extended(self, state: State, token: int) -> tuple[str, bytes]:
        data = state.pending + self.vocabulary[token]
        piece, used = codecs.utf_8_decode(data, "replace", False)
        return state.text + piece, data[used:]

    def advance(self, state: State, token: int, end_logprob: float | None = None) -> State:
        """`end_logprob` is what the end token had in this token's place."""
        ids, part = (*state.ids, token), self.part(state)
        if part is None or len(state.ids) < self.start(state):
            return State(ids, state.ends)
        text, pending = self._extended(state, token)
        if text.endswith(part.terminator) if part.terminator else token == self.end_token:
            return State(ids, (*state.ends, len(ids)))
        if part.rules.max_chars and self._could_have_ended(part, state, text[len(state.text) :]):
            return State(ids, state.ends, text, pending, len(state.ids), end_logprob)
        return State(ids, state.ends, text, pending, state.safe, state.end_logprob)

    def _could_have_ended(self, part: Part, state: State, piece: str) -> bool:
        """Only the next piece shows whether a full stop ended a sentence."""
        text = state.text
        if not text or text[-1].isspace() or state.pending or part.rules.schema or part.field.kind != "text":
            return False
        if not piece.startswith("\n"):
            if text[-1].isalnum() or not ends_with_mark(text):
                return False
            # The piece may be a whole word, or only the start of one.
            words = [piece, f"{piece}x"] if piece.strip() else [f"{piece}X"]
            if not all(len(text) in sentence_ends(text + word) for word in words):
                return False
        if part.grammar:
            cursor, ids = self.cursor(state)
            if not cursor.may_end((*ids, *part.closing) if part.terminator else ids):
                return False
        return len(text.lstrip()) <= part.rules.max_chars and not self._to_closing(part, text.lstrip())

    def replay(self, ids: Sequence[int]) -> State:
        state = State()
        for token in ids:
            state = self.advance(state, token)
        return state

    def choices(self, state: State) -> list[Tokens]:
        """Returns the rest of each of the part's choices that the text has begun."""
        written = state.ids[self.start(state) :]
        return [ids[len(written) :] for ids in self.parts[len(state.ends)].choices if ids[: len(written)] == written]

    def forced(self, state: State) -> Tokens:
        """Returns some tokens that must come next, or none if there is a choice."""
        if state.forced is None:
            state.forced = self._forced(state)
        return state.forced

    def _forced(self, state: State) -> Tokens:
        length, part = len(state.ids), self.part(state)
        if length < len(self.pinned):
            return self.pinned[length:]
        if part is None:
            return (self.end_token,)
        if length < self.start(state):
            return part.opening[length - self.start(state) :]
        if part.choices and (rests := self.choices(state)):
            return min(rests)[: shared_length(min(rests), max(rests))]
        if not part.grammar:
            return ()
        cursor, ids = self.cursor(state)
        allowed = []
        for token in cursor.forced(ids):
            if self.part(state) is not part or self.objection(state, token):
                break
            allowed.append(token)
            state = self.advance(state, token)
        return tuple(allowed)

    def run(self, state: State, most: int) -> list[int]:
        """Returns up to `most` forced tokens, short of the end token."""
        tokens: list[int] = []
        while len(tokens) < most and (more := list(takewhile(self.end_token.__ne__, self.forced(state)))):
            for token in more[: most - len(tokens)]:
                tokens.append(token)
                state = self.advance(state, token)
        return tokens

    def objection(self, state: State, token: int) -> Objection | None:
        """Judges a token that no grammar bars, in a part that is not a choice."""
        part = self.parts[len(state.ends)]
        if token == self.end_token and not part.terminator:
            return Objection.BARRED if state.pending else self._to_closing(part, state.text.lstrip())
        if not self.vocabulary[token]:
            return Objection.BARRED
        text, pending = self._extended(state, token)
        if "\ufffd" in text[len(state.text) :] and "\ufffd".encode() not in state.pending + self.vocabulary[token]:
            return Objection.BARRED  # It would leave a character unfinished.
        rules, value = part.rules, text.lstrip()
        if part.terminator:
            value = value.rstrip("\n")
            if (at := text.find(part.terminator)) >= 0 and (pending or at + len(part.terminator) < len(text)):
                return Objection.BARRED
        if rules.ban and self._is_banned(state, text):
            return Objection.BARRED
        if rules.max_chars and len(value) + bool(pending) > rules.max_chars:
            is_code = rules.patterns and " " not in value  # It has no sentences, so it may end wherever it matches.
            return Objection.BARRED if is_code or part.field.kind == "number" else Objection.DOOMED
        if not (part.terminator and text.endswith(part.terminator)):
            return None
        if part.grammar:
            cursor, ids = self.cursor(state)
            if not cursor.may_end((*ids, token)):
                return Objection.BARRED
        return self._to_closing(part, value)

    def _is_banned(self, state: State, text: str) -> bool:
        index, piece = len(state.ends), text[len(state.text) :]
        start = max(0, len(state.text) - self._windows[index])
        rules = self.parts[index].rules
        if rules.banned_so_far.search(folded(rules.said(text[start:])), int(start > 0)):
            return True
        # The token of a banned word is barred at once. Otherwise it could only be saved by a made-up ending.
        return folded(piece.lstrip()) in self._words[index] and not (piece[0].isalnum() and state.text[-1:].isalnum())

    def _to_closing(self, part: Part, value: str) -> Objection | None:
        rules = part.rules
        if not value:
            return None if part.may_be_empty else Objection.BARRED
        if rules.lacks_phrase(value):
            return Objection.DOOMED
        is_open = rules.max_chars and rules.is_prose and not rules.is_whole(value)
        return Objection.BARRED if is_open or (rules.ban and rules.banned.search(folded(rules.said(value)))) else None

    def ends_sentence(self, token: int) -> bool:
        piece = self.vocabulary[token].decode(errors="replace")
        return token == self.end_token or "\n" in piece or ends_with_mark(piece)

    def _rests(self, index: int, text: str, pending: bytes) -> Iterator[bytes]:
        """Yields what is left to write of each missing phrase, if the text goes on with it."""
        for phrase, data in zip(self.parts[index].rules.phrases, self._phrases[index], strict=True):
            if phrase not in text:
                tail = b" " * (not text.startswith(" ")) * bool(text) + text[-len(data) :].encode() + pending
                yield data[overlap_length(tail, data) :]

    def urged(self, state: State) -> list[int]:
        """Returns the tokens that would start or continue a missing phrase."""
        tokens = map(self.vocabulary.first_token, self._rests(len(state.ends), state.text, state.pending))
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def debt(self, state: State, token: int) -> int:
        """Returns how far the text with `token` is from having its phrases, in bytes."""
        index, part = len(state.ends), self.part(state)
        later = sum(len(data) for phrases in self._phrases[index + 1 :] for data in phrases)
        if part is None or not part.may_fail:
            return later
        text, pending = self._extended(state, token)
        is_open = self.hedges and part.rules.max_chars and not (state.safe or self.ends_sentence(token))
        is_open = is_open and not ends_with_mark(state.text)
        return later + sum(map(len, self._rests(index, text, pending))) + bool(is_open)

    def read(self, ids: Sequence[int]) -> list[Written]:
        """Returns what the tokens have of each part."""
        state, written = self.replay(ids), []
        for index, part in enumerate(self.parts):
            is_whole, start = (
                index < len(state.ends),
                self.start(state, index) if index <= len(state.ends) else len(ids),
            )
            tokens = slice(start, state.ends[index] if is_whole else None)
            data = b"".join(map(self.vocabulary.__getitem__, ids[tokens]))
            text = codecs.utf_8_decode(data, "replace", False)[0].lstrip().rstrip("\n")  # It has whole characters.
            written.append(
                Written(part, text if part.given is None else part.given, tokens, is_whole or part.given is not None)
            )
        return written

    def settled(self, ids: Sequence[int]) -> Sequence[int]:
        """Returns the start of a text that no later attempt will take back."""
        if not self.may_fail:
            return ids
        state = self.replay(ids)
        if (part := self.part(state)) is None or not part.may_fail:
            return ids
        if not part.rules.max_chars and not part.rules.lacks_phrase(state.text):
            return ids
        return ids[: state.safe or self.start(state)]

    def relaxed(self, index: int) -> list[Part]:
        """Returns the parts, with one of them free of the rules that a text can fail."""
        free = replace(self.parts[index], rules=replace(self.parts[index].rules, max_chars=0, require=()))
        return [*self.parts[:index], free, *self.parts[index + 1 :]]


def _with_space(phrase: str) -> bytes:
    return (" " * (not IS_UNSPACED.match(phrase)) + phrase).encode()
