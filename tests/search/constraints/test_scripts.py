"""Rules on texts in other scripts than English's."""

import pytest
from records import memorise

import graftlm
from graftlm.config.settings import Decoding
from graftlm.search.constraints.guide import Guide, GuideState, Violation

BANNED = {
    "무료": ["오늘 무료배송", "배송은 무료입니다"],
    "무료 배송": ["무료배송이에요"],
    "무료배송": ["무료 배송"],
    "술": ["술을 팝니다"],
    "رخيص": ["الثمن الرخيص", "وبالرخيص", "حقيبة رخيصة", "رَخِيص", "رخـيص"],
    "شحن مجاني": ["مع الشحن المجاني"],
    "أفضل": ["الافضل"],
    "זול": ["והזולים", "זוֹל"],
    "חינם": ["בחינם", "משלוח חינמי"],
    "indirim": ["İNDİRİM", "INDIRIM"],
    "ŞIK": ["çok şık"],
    "groß": ["GROSS", "GROẞ"],
    "δωρεάν": ["ΔΩΡΕΑΝ"],
    "дешёвый": ["Дешевый"],
    "sale": ["ＳＡＬＥ", "夏のSALE開催", "SALE은"],
    "セール": ["夏ｾｰﾙ中"],
    "ฟรี": ["ส่งฟรีวันนี้"],
    "ແຖມ": ["ມີຂອງແຖມພິເສດ"],
    "cheap": ["che\u00adap"],
}
ALLOWED = {"ass": "a class assists", "مال": "جمال الشمال", "술": "새 기술", "זול": "פזול", "año": "el ano", "कम": "कमी"}


def obeys(model, ban, text):
    """Returns whether the search would let the text be written, and whether the last check passes it."""
    guide: Guide = model._model.guide({"name": "cat"}, Decoding(ban=ban))
    state, violations = GuideState(), []
    for token in [*guide.vocabulary.tokens.tokenize_str(text), guide.end_token]:
        violations.append(guide.violation(state, token))
        state = guide.advance(state, token)
    return Violation.BARRED not in violations, not guide.parts[0].rules.broken(text)


@pytest.fixture(scope="module")
def hindi(lm, tmp_path_factory):
    rows = [{"name": f"n{number}", "text": "रंग लाल है। दाम कम है।"} for number in range(2)]
    out = tmp_path_factory.mktemp("hindi") / "model"
    memorise(rows, lm, out=out, input="name:text", for_facts=False)
    return graftlm.load(out, device="cpu")


@pytest.mark.parametrize("ban", BANNED)
def test_a_ban_holds_for_the_forms_of_its_script(wild, ban):
    assert {text: obeys(wild, ban, text) for text in BANNED[ban]} == dict.fromkeys(BANNED[ban], (False, False))


@pytest.mark.parametrize("ban", ALLOWED)
def test_a_short_ban_allows_other_words(wild, ban):
    assert obeys(wild, ban, ALLOWED[ban]) == (True, True)


@pytest.mark.parametrize("limit", [{"max_chars": 15}, {"max_sentences": 1}])
def test_a_text_ends_at_a_danda(hindi, limit):
    settings = {"beams": 1, "no_repeat_ngram": 0, "max_new_tokens": 90, **limit}
    assert hindi.generate({"name": "n1"}, **settings).text == "रंग लाल है।"
    assert "".join(hindi.stream({"name": "n1"}, **settings)) == "रंग लाल है।"


@pytest.mark.parametrize("name", ["max_new_tokens", "max_chars"])
def test_no_limit_breaks_a_character(hindi, name):
    texts = [hindi.generate({"name": "n1"}, beams=1, no_repeat_ngram=0, **{name: size}).text for size in (5, 6, 7, 9)]
    assert all(texts) and "\ufffd" not in "".join(texts)
