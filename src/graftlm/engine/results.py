"""From a search's tokens to results: their text, their fields, and the rules that they break."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Assessment, FieldText, Problem, Result
from graftlm.model.graft import Graft
from graftlm.search.constraints.guide import Guide, Written
from graftlm.search.constraints.streaming import FieldStreamer
from graftlm.search.search import Hypothesis
from graftlm.search.stopping import TextStreamer, before_stop

_CUT = Problem("rule", None, None, "The length limit came before it was whole. Raise max_new_tokens.")


def to_result(
    model: Graft, hypotheses: Sequence[Hypothesis], settings: Decoding, row: int = 0, inputs: Inputs | None = None
) -> Result:
    """Returns the first text as a result, with the others as its alternatives. Rules need the row's `inputs`."""
    results, guide = [], None if inputs is None else model.guide(inputs, settings)
    for found in hypotheses:
        text = before_stop(_whole_characters(model, found), settings)
        tokens, logprobs = model.template.tokenizer.token_texts(found.tokens), list(found.logprobs)
        result = Result(text, sum(logprobs), found.finish_reason, tokens, logprobs, row=row, _ids=found.tokens)
        result = replace(result, _texts={model.spec.target: FieldText(text, math.exp(result.logprob))})
        if guide and not model.spec.codec.is_bare:
            result = _with_fields(model, guide, result)
        elif guide:
            part = guide.parts[0]
            is_cut = found.finish_reason == "length" and bool(part.grammar or part.rules.max_chars)
            result = replace(result, _broken=[_CUT] * is_cut + part.rules.broken(text))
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


def _with_fields(model: Graft, guide: Guide, result: Result) -> Result:
    written = {each.part.field.name: each for each in guide.read(result._ids)}
    texts, broken = {}, []
    for field in model.spec.fields:
        each = written[field.name]
        probability = math.exp(sum(result.token_logprobs[each.tokens])) if each.is_whole else 0.0
        text = each.text if each.is_whole or field.kind == "text" else ""
        texts[field.name] = FieldText(text, probability, each.is_whole, each.part.given is not None)
        broken += [problem.of_field(field.name) for problem in _broken(each, result)]
    return replace(
        result,
        text=texts[model.spec.target].text,
        fields={field.name: field.value(texts[field.name].text) for field in model.spec.fields},
        probabilities={
            field.name: texts[field.name].probability for field in model.spec.fields if field.kind == "label"
        },
        _texts=texts,
        _broken=broken,
    )


def _broken(written: Written, result: Result) -> list[Problem]:
    if written.is_whole:
        return written.part.rules.broken(written.text)
    if result.finish_reason == "length":
        return [_CUT]
    return [Problem("rule", None, None, "No value was found that obeys the rules.")]


class Streamer:
    """Gives the pieces of a growing result, each with the name of its target."""

    def __init__(self, model: Graft, row: Inputs, settings: Decoding) -> None:
        guide, self.target = None if model.spec.codec.is_bare else model.guide(row, settings), model.spec.target
        self.fields, self.text = FieldStreamer(guide) if guide else None, TextStreamer(model.template, settings)

    def next(self, tokens: Sequence[int]) -> list[tuple[str, str]]:
        return self.fields.next(tokens) if self.fields else self._named(self.text.next(tokens))

    def rest(self, result: Result) -> list[tuple[str, str]]:
        if self.fields:
            return self.fields.rest({name: each.text for name, each in result._texts.items()})
        return self._named(self.text.rest(result.text))

    def _named(self, piece: str) -> list[tuple[str, str]]:
        return [(self.target, piece)] if piece else []
