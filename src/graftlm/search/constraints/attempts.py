"""What is tried when a text has run past its length, or would end without a required phrase.

First the field ends at its last whole sentence that obeys. If it has none, a wide search writes it again, with beams
set aside for the missing phrases and for a sentence that ends. If that fails too, the field is written whole without
those two rules, and its result says which it breaks.
"""

from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.search.constraints.guide import Guide, State
from graftlm.search.search import Hypothesis

WIDE = 12


class Attempts:
    def __init__(self, guide: Guide, settings: Decoding) -> None:
        self.guide, self.settings = guide, settings  # Those of the search that runs now.
        self.first_guide, self.first_settings = guide, settings
        self.texts: list[Hypothesis] = []
        self._place, self._tried = 0, set[tuple[int, str]]()

    def after(self, texts: list[Hypothesis]) -> list[Hypothesis] | None:
        """Takes a search's texts. It returns the final ones, or None if `guide` and `settings` are to be searched."""
        if self.texts:
            self.texts[self._place] = texts[0]
        elif self.settings.has_beams:
            failures = [self._failure(text) for text in texts]
            self.texts = [
                text for text, state in zip(texts, failures, strict=True) if not state or state.safe
            ] or texts[:1]
        else:
            self.texts = list(texts)
        while self._place < len(self.texts):
            if (state := self._failure(self.texts[self._place])) and self._goes_on(state):
                return None
            self._place, self._tried, self.guide = self._place + 1, set(), self.first_guide
        return (
            list({text.tokens: text for text in self.texts}.values()) if self.first_settings.has_beams else self.texts
        )

    def _failure(self, text: Hypothesis) -> State | None:
        guide = self.guide
        if not guide.may_fail:
            return None
        stuck = guide.stuck.get(text.tokens[:-1]) if text.tokens[-1] == guide.end_token else None
        state = stuck or guide.replay(text.tokens)
        if (part := guide.part(state)) is None or not part.may_fail:
            return None
        is_cut = part.rules.max_chars and text.finish_reason == "length"
        return state if stuck or is_cut or part.rules.lacks_phrase(state.text) else None

    def _goes_on(self, state: State) -> bool:
        """Sets the next attempt up, unless the text can be mended without one or not at all."""
        guide, index, text = self.guide, len(state.ends), self.texts[self._place]
        part, pinned = guide.parts[index], state.ids[: state.ends[-1] if index else 0]
        if state.safe and not part.terminator and state.end_logprob is not None:
            tokens, logprobs = (
                (*state.ids[: state.safe], guide.end_token),
                (*text.logprobs[: state.safe], state.end_logprob),
            )
            self.texts[self._place] = replace(text, tokens=tokens, logprobs=logprobs, score=sum(logprobs))
            return False
        step = "shorter" if state.safe else "free" if (index, "wide") in self._tried else "wide"
        if (index, step) in self._tried:
            return False
        self._tried.add((index, step))
        first = self.first_settings
        self.settings = first.replace(n=1)
        if step == "wide":
            self.settings = first.replace(
                n=1, beams=max(WIDE, first.width * first.has_beams), temperature=0.0, steer=True
            )
        parts = guide.relaxed(index) if step == "free" else guide.parts
        pinned = (*state.ids[: state.safe], *part.closing) if state.safe else pinned
        self.guide = Guide(parts, guide.vocabulary, pinned, hedges=step == "wide")
        return True


def with_room(settings: Decoding, guide: Guide) -> Decoding:
    """The cells that a row already has do not count against `max_new_tokens`. Rows of like size share a search."""
    given = sum(len(part.opening) + len(part.choices[0]) for part in guide.parts if part.given is not None)
    return (
        settings.replace(max_new_tokens=min(settings.max_new_tokens - (-given // 32) * 32, 131072))
        if given
        else settings
    )
