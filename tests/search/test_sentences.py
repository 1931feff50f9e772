"""Sentence ends, for max_sentences, for streams and for the check."""

import pytest

from graftlm.config.settings import Decoding
from graftlm.facts.words import sentence_spans
from graftlm.search.stopping import before_stop, has_stop, settled_text
from graftlm.verdict.fluency import repeated

TEXTS = [
    ["A shirt by U.S. Polo Assn. in blue.", " Mr. Anderson and Dr. Ito wear it.", " It fits."],
    ["It weighs approx. 3.5 kg, incl. the box.", " See example.com for more!", " Why not?"],
    ['It is 5" wide.', ' He said "Go."', ' It is 6" long.'],
    ["Die Jacke ist z. B. ab dem 3. Mai lieferbar.", " Sie wiegt ca. 500 Gramm.", " Gut."],
    ["Доставка в г. Москва стоит недорого.", " Цвет красный."],
    ["यह केतली लाल है।", " इसका दाम कम है।", " यह नई है।"],
    ["یہ کیتلی سرخ ہے۔", " کیا قیمت کم ہے؟", " ہاں۔"],
    ["他说：「很好。」", "价格是３．５元！", "对吗？"],
    ["the pub is cheap .", " it is near the river ."],
    ["A title", "\n\nA line.", "\nThe last"],
]


@pytest.mark.parametrize("sentences", TEXTS)
def test_a_growing_text_stops_and_streams_at_its_sentences(sentences):
    text = "".join(sentences)
    for count in range(1, len(sentences) + 1):
        settings = Decoding(max_sentences=count)
        sent = ""
        for size in range(1, len(text) + 1):
            sent += settled_text(text[:size], settings)[len(sent) :]
            if has_stop(text[:size], settings):
                break
        kept = before_stop(text[:size], settings)
        assert kept == sent + kept[len(sent) :] == "".join(sentences[:count])


@pytest.mark.parametrize("sentences", TEXTS)
def test_the_check_finds_the_same_sentences(sentences):
    text = "".join(sentences)
    assert [text[start:end] for start, end in sentence_spans(text)] == [each.strip() for each in sentences]


def test_a_hindi_sentence_that_comes_twice_is_repeated():
    assert [problem.span for problem in repeated("यह लाल है। दाम कम है। दाम कम है।", set())] == [(22, 32)]
