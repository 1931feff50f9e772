"""What is tried when a text has run past its length, or would end without a required phrase.

First the field ends at its last whole sentence that obeys. If it has none, a wide search writes it again, with beams
set aside for the missing phrases and for a sentence that ends. If that fails too, the field is written whole without
those two rules, and its result says which it breaks.
"""

import math
from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.search.constraints.guide import Guide, GuideState
from graftlm.search.search import Hypothesis

WIDE = 12


class Attempts:
    def __init__(self, guide: Guide, settings: Decoding) -> None:
        self.first_guide = guide
        self.first_settings = _with_room(settings, guide)
        self.guide, self.settings = guide, self.first_settings  # Those of the search that runs now.
        self.texts: list[Hypothesis] = []
        self._place, self._tried = 0, set[tuple[int, str]]()

    def after(self, texts: list[Hypothesis]) -> list[Hypothesis] | None:
        """Takes a search's texts. It returns the final ones, or None if `guide` and `settings` are to be searched."""
        if self.texts:
            self.texts[self._place] = texts[0]
        elif self.settings.has_beams:
            usable = [text for text in texts if not (state := self._failure(text)) or state.fallback]
            self.texts = usable or texts[:1]
        else:
            self.texts = list(texts)
        while self._place < len(self.texts):
            if (state := self._failure(self.texts[self._place])) and self._goes_on(state):
                return None
            self._place += 1
            self._tried = set()
            self.guide = self.first_guide
        distinct = {text.tokens: text for text in self.texts}.values()  # Shortened beams may have become equal.
        return list(distinct) if self.first_settings.has_beams else self.texts

    def _failure(self, text: Hypothesis) -> GuideState | None:
        guide = self.guide
        if not guide.may_fail:
            return None
        dead_end = guide.dead_ends.get(text.tokens[:-1]) if text.tokens[-1] == guide.end_token else None
        state = dead_end or guide.replay(text.tokens)
        if (part := guide.part(state)) is None or not part.may_fail:
            return None
        is_cut = part.rules.max_chars and text.finish_reason == "length"
        return state if dead_end or is_cut or part.rules.lacks_phrase(state.text) else None

    def _goes_on(self, state: GuideState) -> bool:
        """Sets the next attempt up, unless the text can be mended without one or not at all."""
        guide = self.guide
        index = len(state.ends)
        text = self.texts[self._place]
        part, first = guide.parts[index], self.first_settings
        if state.fallback and not part.terminator and state.end_logprob is not None:
            logprobs = (*text.logprobs[: state.fallback], state.end_logprob)
            tokens = (*state.ids[: state.fallback], guide.end_token)
            self.texts[self._place] = Hypothesis(tokens, logprobs, sum(logprobs), text.finish_reason)
            return False
        step = "shorter" if state.fallback else "free" if (index, "wide") in self._tried else "wide"
        if (index, step) in self._tried:
            return False
        self._tried.add((index, step))
        self.settings = first.replace(n=1)
        parts = list(guide.parts)
        prefix = state.ids[: max(state.ends, default=0)]
        if step == "shorter":
            prefix = (*state.ids[: state.fallback], *part.closing)
        elif step == "wide":
            beams = max(WIDE, first.width) if first.has_beams else WIDE
            self.settings = first.replace(n=1, beams=beams, temperature=0.0, steer=True)
        else:
            parts[index] = replace(part, rules=replace(part.rules, max_chars=0, require=()))
        self.guide = Guide(parts, guide.vocabulary, prefix, wide=step == "wide")
        return True


def _with_room(settings: Decoding, guide: Guide) -> Decoding:
    """The cells that a row already has do not count against `max_new_tokens`. Rows of like size share a search."""
    given = sum(len(part.opening) + len(part.choices[0]) for part in guide.parts if part.given is not None)
    limit = min(settings.max_new_tokens + 32 * math.ceil(given / 32), 131072)
    return settings.replace(max_new_tokens=limit) if given else settings
