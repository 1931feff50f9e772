"""Shows a model the user's latest corrections as its examples. Its folder stays as it is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from graftlm.app.workspace import Record
from graftlm.config.judging import Judging
from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs, Origin
from graftlm.core.messages import Listener, reporting_to
from graftlm.facts.alignment import learn_lexicon
from graftlm.facts.outline import REQUIRED, common
from graftlm.facts.rows import RowFacts
from graftlm.facts.words import sentence_spans, words
from graftlm.lm import families
from graftlm.lm.tokenizer import Demonstration, Template, Tokenizer, row_lines
from graftlm.model.parsing import parse_rows
from graftlm.model.spec import Spec
from graftlm.model.verdicts import Assessor
from graftlm.storage.models import SavedModel
from graftlm.tables.table import Table
from graftlm.training.routes.examples import EXAMPLE_CHARACTERS

SHOWN, ASKED = 6, 8  # So many corrections are examples, and so many are put to the judge.
ENOUGH = 3  # From a lone example an LM copies facts, so with fewer than these it keeps its own examples too.
STATED = 0.5  # A column is no longer required once the corrections state it more rarely than this.


def takes_examples(stored: SavedModel) -> bool:
    """An LM that was tuned without examples would not know what to make of them, unless it is a large chat LM."""
    spec = stored.spec
    has_turns = not spec.frame.chat or spec.frame.around_answer
    is_used_to = spec.tune == "none" or spec.frame.examples or (spec.frame.chat and spec.decoding.trim)
    return bool(is_used_to and has_turns and spec.codec.is_bare and stored.columns().have_text_form)


def with_corrections(
    stored: SavedModel, tokenizer: Tokenizer, corrections: Sequence[Record], judging: Judging, device: torch.device
) -> tuple[SavedModel, int]:
    """Takes rows of reviews, the latest first. Also returns how many of them the LM is shown."""
    spec, columns = stored.spec, stored.columns()
    table = Table("The corrections", [*{name: None for row in corrections for name in row["cells"]}])
    table.rows = [row["cells"] for row in corrections]
    with reporting_to(Listener()):
        parsed = parse_rows(table, columns, Origin(), range(len(corrections)))[0]
    pairs = [(inputs, corrections[at]["texts"][spec.target]) for at, inputs in parsed.items() if inputs]
    shown, room = list[Demonstration](), EXAMPLE_CHARACTERS
    for inputs, text in pairs:
        row = row_lines(columns.to_text(inputs))
        if len(shown) < SHOWN and (size := len(row) + len(spec.frame.request) + len(text)) <= room:
            shown, room = [Demonstration(row=row, text=text), *shown], room - size  # The last example counts most.
    examples = shown if len(shown) >= ENOUGH else [*spec.frame.examples, *shown][-SHOWN:]
    context = families.context_length(families.load_config(stored.lm)) - spec.prefix_positions
    before = Template(tokenizer, spec.frame).overhead
    while (template := Template(tokenizer, spec.frame.replace(examples=examples))).overhead > max(before, context // 2):
        examples = examples[1:]
    if not (count := sum(example in shown for example in examples)):
        return stored, 0
    spec = spec.replace(frame=template.frame)
    if len(pairs) >= ENOUGH:
        spec = _in_their_style(spec, [RowFacts.of(columns.all_to_text(row)) for row, _ in pairs], [x for _, x in pairs])
        if slogans := _slogans(Assessor(spec, columns, template, Decoding(), judging, device), pairs[:ASKED]):
            spec = spec.replace(frame=spec.frame.replace(instruction="\n".join([spec.frame.users_words, *slogans])))
    longest = max(template.target_length(text) for _, text in pairs)
    decoding = spec.decoding.replace(openings=[], max_new_tokens=max(spec.decoding.max_new_tokens, longest * 5 // 4))
    limit = "whole_tokens" if spec.whole_tokens else "max_source_tokens"
    left = context - template.overhead  # The examples take their room from the longest rows.
    fitting = {limit: min(getattr(spec, limit), left - min(decoding.max_new_tokens, left // 2))}
    return replace(stored, spec=spec.replace(decoding=decoding, **fitting)), count


def _in_their_style(spec: Spec, rows: list[RowFacts], texts: list[str]) -> Spec:
    """The check and the search must not take out what the user keeps putting in, nor ask for what they take out."""
    learned, old = learn_lexicon(rows, texts, list(spec.constants.values())), spec.main_lexicon
    required = old.must_state and [name for name in old.must_state if learned.stated.get(name, 1) >= STATED]
    standard, names = [*old.standard, *learned.standard], old.names and [*old.names, *(learned.names or ())]
    lexicon = old.replace(must_state=required, standard=standard, names=names)
    lexicon = lexicon.replace(outline=learned.outline, punctuated=learned.punctuated)
    used = {word for text in texts for word in words(text)}
    shape = {"sections": common(learned.outline, REQUIRED), "min_new_tokens": 0, "usual_tokens": 0}
    decoding = spec.decoding.replace(worn=[word for word in spec.decoding.worn if word not in used], **shape)
    return spec.replace(lexicons={spec.target: lexicon}, decoding=decoding)


def _slogans(assessor: Assessor, pairs: Sequence[tuple[Inputs, str]]) -> list[str]:
    """Returns the standard sentences that the judge denies even of rows for which the user has approved them.

    It takes any "no" in a row to speak against a sentence such as a sign-off. Its denial of these says nothing, so
    they count as the user's own words. Any other standard sentence is still flagged where a row contradicts it.
    """
    lexicon, denied = assessor.spec.main_lexicon, Counter[str]()
    for row, text in pairs:
        for sentence in filter(lexicon.is_standard, (text[start:end] for start, end in sentence_spans(text))):
            denied[sentence] += any(each.kind == "contradicted" for each in assessor.text(row, sentence).problems)
    return [sentence for sentence, count in denied.items() if count > 1]  # One may be the user's slip.
