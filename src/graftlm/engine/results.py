"""From a search's tokens to results: their text, their fields, and the rules that they break."""

import codecs
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Assessment, FieldText, Problem, Result
from graftlm.model.graft import Graft
from graftlm.model.spec import Spec
from graftlm.search.constraints.guide import Guide, GuideState
from graftlm.search.constraints.parts import Part
from graftlm.search.growing import GrowingText
from graftlm.search.search import Hypothesis
from graftlm.search.stopping import before_stop

_CUT = Problem("rule", None, None, "The length limit came before it was whole. Raise --max-new-tokens.")
_NO_VALUE = Problem("rule", None, None, "No value was found that obeys the rules.")


def to_result(
    model: Graft, hypotheses: Sequence[Hypothesis], settings: Decoding, row: int = 0, inputs: Inputs | None = None
) -> Result:
    """Returns the first text as a result, with the others as its alternatives. Rules need the row's `inputs`."""
    guide = None if inputs is None else model.guide(inputs, settings)
    results = []
    for found in hypotheses:
        tokens = model.template.tokenizer.token_texts(found.tokens)
        logprobs = list(found.logprobs)
        text = before_stop(_whole_characters(model, found), settings)
        result = Result(text, sum(logprobs), found.finish_reason, tokens, logprobs, row=row, _ids=found.tokens)
        if guide and not model.spec.codec.is_bare:
            result = _as_record(result, model.spec, guide)
        else:
            texts = {model.spec.target: FieldText(text, math.exp(result.logprob))}
            result = replace(result, _texts=texts, _broken=_broken(result, guide.parts[0]) if guide else [])
        results.append(result.with_verdict(Assessment(0.0, list(result._broken))) if result._broken else result)
    return replace(results[0], alternatives=results[1:])


def _whole_characters(model: Graft, found: Hypothesis) -> str:
    """Returns the text without a last character of which the length limit has left only the first bytes."""
    text, tokens = model.template.text(found.tokens), found.tokens
    if found.finish_reason != "length" or not text.endswith("\ufffd"):
        return text
    data = b"".join(model.part_maker.vocabulary[token] for token in tokens)
    if "\ufffd" in codecs.utf_8_decode(data, "replace", False)[0]:  # The model garbled the text, and not the limit.
        return text
    # Llama's tokenizer garbles the whole run of bytes that such a character ends, so its tokens must go too.
    return max((model.template.text(tokens[:end]).rstrip("\ufffd") for end in (None, -1, -2, -3)), key=len)


def _broken(result: Result, part: Part) -> list[Problem]:
    """A bare text has no closing to reach, so the length limit spoils it only if a rule is about how it ends."""
    cut = [_CUT] if result.finish_reason == "length" and (part.grammar or part.rules.max_chars) else []
    return cut + part.rules.broken(result.text)


def _as_record(result: Result, spec: Spec, guide: Guide) -> Result:
    written, texts, broken = guide.read(guide.replay(result._ids)), {}, []
    for field in spec.fields:
        each = written[field.name]
        probability = math.exp(sum(result.token_logprobs[each.tokens])) if each.is_whole else 0.0
        texts[field.name] = FieldText(each.text, probability, each.is_whole, each.part.given is not None)
        unfinished = _CUT if result.finish_reason == "length" else _NO_VALUE
        problems = each.part.rules.broken(each.text) if each.is_whole else [unfinished]
        broken += [problem.of_field(field.name) for problem in problems]
    values = {field.name: field.value(texts[field.name].text) for field in spec.fields}
    labels = {field.name: texts[field.name].probability for field in spec.fields if field.kind == "label"}
    text = texts[spec.target].text
    return replace(result, text=text, fields=values, probabilities=labels, _texts=texts, _broken=broken)


class Streamer:
    """Cuts a growing result into pieces that join to its final texts. Each comes with the name of its field."""

    def __init__(self, model: Graft, row: Inputs, settings: Decoding) -> None:
        self.model = model
        self.sent = Counter[str]()
        self.guide = None if model.spec.codec.is_bare else model.guide(row, settings)
        self.state, self.text, self.length = GuideState(), GrowingText(model.template, settings), 0

    def next(self, tokens: Sequence[int]) -> list[tuple[str, str]]:
        """Takes all the tokens so far, and reads the new ones."""
        if not self.guide:
            for token in tokens[self.length :]:
                self.text, self.length = self.text.then(token), self.length + 1
            return self._new({self.model.spec.target: self.text.settled()})
        self.state = self.guide.replay(tokens, self.state)
        parts = self.guide.read(self.state).items()
        return self._new({name: each.text if each.is_whole else each.text.rstrip("\ufffd\n") for name, each in parts})

    def rest(self, result: Result) -> list[tuple[str, str]]:
        return self._new({name: each.text for name, each in result._texts.items()})

    def _new(self, texts: Mapping[str, str]) -> list[tuple[str, str]]:
        pieces = [(name, piece) for name, text in texts.items() if (piece := text[self.sent[name] :])]
        self.sent.update({name: len(piece) for name, piece in pieces})
        return pieces
