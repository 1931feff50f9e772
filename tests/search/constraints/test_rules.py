"""Rules on a lone text."""

import json
import random
import re

import jsonschema
import pytest
from records import CAT, DOG, PROSE, SEARCHES, memorise
from support import train
from tiny_lms import make_tokenizer, save_tiny_lm

import graftlm
from graftlm import GraftError
from graftlm.engine.engine import RunningBatch

ROWS = [{"name": "cat"}, {"name": "dog"}]
each_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
GUIDED = {"beams": 2, "guidance": 1.5}
FORM = {
    "type": "object",
    "properties": {"a_long_name_for_a_key": {"enum": ["yes", "no"]}},
    "additionalProperties": False,
    "required": ["a_long_name_for_a_key"],
}


@each_search
def test_rules_that_do_not_bind_change_nothing(prose, search):
    plain, ruled = (prose.generate(ROWS, **search, **rules) for rules in ({}, {"max_chars": 99, "ban": "zebra"}))
    assert [result.text for result in ruled] == [result.text for result in plain] == [CAT, DOG]
    assert [(result.verdict, result.fields) for result in ruled] == [(None, None)] * 2


@each_search
def test_a_length_ends_on_a_whole_sentence(prose, search):
    results = prose.generate(ROWS, max_chars=33, **search)
    assert [(result.text, result.verdict) for result in results] == [
        ("The cat is small.", None),
        ("The dog is large and high up.", None),
    ]
    assert results[0].logprob == pytest.approx(prose.score(ROWS[0], results[0].text).logprob, abs=1e-3)
    assert "".join(prose.stream(ROWS[0], max_chars=33, **search)) == results[0].text


def test_a_row_that_cannot_obey_is_flagged_and_not_cut(prose, tmp_path, capsys):
    [result] = prose.generate(ROWS[1:], max_chars=2, out=tmp_path / "out.jsonl")
    assert (result.text, result.verdict, result.problems[0].kind) == (DOG, "review", "rule")
    assert json.loads((tmp_path / "out.jsonl").read_text())["text_verdict"] == "review"
    assert "no text was found that obeys" in capsys.readouterr().err
    assert prose.generate(ROWS[1], max_chars=2, check=True).problems[0].kind == "rule"
    assert "".join(prose.stream(ROWS[1], max_chars=2)) == DOG


@each_search
def test_a_phrase_that_the_model_would_not_write_is_required(prose, search):
    rows = [{"name": "cat", "brand": "Zoë 猫"}, {"name": "dog", "brand": ""}]
    cat, dog = prose.generate(rows, require=["{brand}", "{name}"], max_new_tokens=80, **search)
    assert "Zoë 猫" in cat.text and "cat" in cat.text and cat.verdict is None
    assert dog.text == DOG


@each_search
@pytest.mark.parametrize("phrase", ["CHEAP", "a  Cheap cat", "Is", "ｃｈｅａｐ"])
def test_a_banned_phrase_never_comes(prose, search, phrase):
    result = prose.generate(ROWS[0], ban=phrase, **search)
    assert not re.search(r"\bis\b" if phrase == "Is" else "a cheap cat", result.text.lower()) and result.verdict is None


def test_a_short_word_is_banned_only_as_a_word(prose):
    assert prose.generate(ROWS[0], ban=["mall", "at"]).text == CAT


def test_a_ban_holds_in_every_tokenisation(wild):
    results = wild.generate(ROWS[0], pattern="[abAB]{30}", ban=["ababa", "bbbbb"], temperature=2.0, n=24, seed=0)
    texts = [result.text.lower() for result in results.candidates if result.verdict is None]
    assert len(texts) == 24 and not [text for text in texts if "ababa" in text or "bbbbb" in text]


def random_pattern(rng, depth=0):
    if depth > 2 or rng.random() < 0.3:
        return rng.choice([r"\d", r"\w", "[a-f]", "cat", "é", r"\.", " ", "[^a-z]", "/", "猫", r"\S"])
    first, second = random_pattern(rng, depth + 1), random_pattern(rng, depth + 1)
    return rng.choice([first + second, f"({first}|{second})", f"({first}){{1,3}}", f"({first})?{second}"])


def random_schema(rng, depth=0):
    if depth > 1 or rng.random() < 0.3:
        leaves = [
            {"type": "boolean"},
            {"type": "null"},
            {"type": "integer", "minimum": -5, "maximum": rng.randint(0, 900)},
            {"type": "number", "minimum": 0, "maximum": 1},
        ]
        return rng.choice(
            [
                *leaves,
                {"enum": ['a "b"', 3, None]},
                {"type": "string", "maxLength": 4},
                {"type": "string", "pattern": "^[a-c]{2}$"},
            ]
        )
    parts = {name: random_schema(rng, depth + 1) for name in rng.sample(["a", "né", "b c"], 2)}
    whole = {
        "type": "object",
        "properties": parts,
        "required": list(parts)[: rng.randint(1, 2)],
        "additionalProperties": False,
    }
    return rng.choice(
        [whole, {"anyOf": list(parts.values())}, {"type": "array", "items": whole, "minItems": 1, "maxItems": 2}]
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_random_lm_writes_only_what_random_forms_allow(wild, seed):
    rng, search = random.Random(seed), list(SEARCHES.values())[seed % 4]
    pattern, schema = f"x{random_pattern(rng)}", random_schema(rng)
    for result in wild.generate(ROWS[0], pattern=pattern, n=3, **search).candidates:
        assert re.fullmatch(pattern, result.text) and (result.finish_reason, result.verdict) == ("stop", None)
    for result in wild.generate(ROWS[0], schema=schema, n=3, **search).candidates:
        assert result.verdict == (None if result.finish_reason == "stop" else "review")
        if result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema)


def test_a_form_that_the_limit_cuts_is_flagged(wild):
    result = wild.generate(ROWS[0], schema=FORM, max_new_tokens=3)
    assert (result.finish_reason, result.verdict, result.problems[0].kind) == ("length", "review", "rule")


@pytest.mark.parametrize(
    ("engine", "search"),
    [("auto", SEARCHES["sampled"]), ("auto", GUIDED), ("static", SEARCHES["steered"]), ("static", GUIDED)],
    ids=str,
)
def test_forced_tokens_take_one_pass_and_have_their_own_scores(made, engine, search, monkeypatch):
    expected = graftlm.load(made("prose"), device="cpu", engine="plain").generate(ROWS, schema=FORM, **search)
    steps, step = [], RunningBatch.step
    monkeypatch.setattr(RunningBatch, "step", lambda *arguments: steps.append(step(*arguments)))
    results = graftlm.load(made("prose"), device="cpu", engine=engine).generate(ROWS, schema=FORM, **search)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.text == theirs.text and ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=2e-3)
    assert len(steps) < len(results[0].tokens) / (2 if engine == "auto" else 1)


def test_an_escape_in_json_hides_no_phrase(prose):
    form = {"enum": ["very\ncheap", 'a 5" nail']}
    for rules in ({"ban": "very cheap"}, {"require": '5" nail'}):
        result = prose.generate(ROWS[0], schema=form, beams=4, **rules)
        assert (json.loads(result.text), result.verdict) == ('a 5" nail', None)


@pytest.mark.parametrize("chat", [False, True])
def test_a_tokenizer_of_pieces_takes_rules_and_fields(tmp_path, chat):
    lm = str(save_tiny_lm(tmp_path / "lm", "llama", make_tokenizer("pieces", chat=chat)))
    rows = [row | {"legs": len(row["text"])} for row in PROSE]
    model = train(rows, lm, target=["legs", "text"], input="name", steps=1, summary_rows=0)
    fields = model.generate(ROWS[0], pattern={"legs": "[1-9]", "text": "a red (cat|dog)"}).fields
    assert fields["legs"] in range(1, 10) and re.fullmatch("a red (cat|dog)", fields["text"])
    # The search must spell a record with the tokens that training taught.
    graft, values = model._model, {"legs": "36", "text": CAT}
    parts = graft.part_maker.parts(graft.spec.decoding)
    spelled = [(*part.opening, *graft.template.value(values[part.field.name]), *part.closing) for part in parts]
    assert list(sum(spelled, ())) == graft.template.target(graft.spec.codec.join(values))


def test_int8_obeys(made):
    result = graftlm.load(made("prose"), device="cpu", quantize="int8").generate(ROWS[0], schema=FORM)
    jsonschema.validate(json.loads(result.text), FORM)


@pytest.mark.parametrize("method", ["cold-fusion", "zero-shot", "psa:copy", "noisy-channel:online"])
def test_every_sort_of_method_obeys_and_writes_fields(lm, method):
    rows = [row | {"kind": row["name"] + "s", "legs": 4} for row in PROSE[:4]]
    model = train(rows, lm, method, ["kind", "legs", "text"], input="name:text", steps=1, summary_rows=0)
    for search in ({"beams": 1}, {"beams": 2}):
        fields = model.generate(ROWS[0], pattern="text=[a-c]{3}-[0-9]", max_new_tokens=80, **search).fields
        assert (
            fields["kind"] in ("cats", "dogs")
            and type(fields["legs"]) is int
            and re.fullmatch(r"[a-c]{3}-\d", fields["text"])
        )


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"require": "very Cheap", "ban": "cheap"}, "required 'very Cheap' has the banned 'cheap'"),
        ({"require": "cheap {name}", "ban": "cheap"}, "has the banned 'cheap'"),
        ({"require": ["abcdef", "uvwxyz"], "max_chars": 10}, "takes 12 characters, and the limit is 10"),
        ({"pattern": r"\d+", "require": "cat"}, "no text with the required 'cat'"),
        ({"pattern": r"\d{9}", "max_chars": 5}, "no text with at most 5 characters"),
        ({"pattern": "so cheap[.!]", "ban": "CHEAP"}, "no text with the ban on 'CHEAP'"),
        ({"pattern": "cheaper", "ban": "cheap"}, "no text with the ban on 'cheap'"),
        ({"pattern": "a|b", "ban": ["a", "b"]}, "the ban on 'a' and the ban on 'b'"),
        ({"schema": {"enum": ["a", "b"]}, "require": "zzz"}, "none of the schema's values"),
        ({"pattern": "a", "schema": FORM}, "cannot be combined"),
        ({"pattern": "a", "stop": "b"}, "would cut"),
        ({"schema": FORM, "max_chars": 9}, "the schema needs 31 characters"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 2}}, "minimum"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": "nowhere.json"}, "Cannot read the schema nowhere.json"),
        ({"schema": {"description": "x" * 30_000}}, "20,000 characters"),
        ({"pattern": "a" * 3000}, "2,000 characters"),
        ({"pattern": "(a"}, "unclosed group"),
        ({"pattern": "a(?=b)"}, "look-around"),
        ({"pattern": "a\\"}, "backslash"),
        ({"max_chars": "title=5"}, "'title', which is no target"),
        ({"max_chars": -1}, "whole number"),
        ({"ban": "txet=cheap"}, "Did you mean 'text'"),
        ({"require": "{price}"}, "no such column"),
        ({"require": "{text}"}, "yet to be written"),
        ({"require": "{name}", "ban": "dog"}, "row 2.* the required 'dog' has the banned"),
    ],
)
def test_rules_that_cannot_be_met_are_refused_before_any_step(prose, rules, message, monkeypatch):
    monkeypatch.setattr(RunningBatch, "add", None)
    with pytest.raises(GraftError, match=message):
        prose.generate(ROWS, **rules)


def test_a_pattern_that_never_compiles_is_given_up(prose):
    with pytest.raises(GraftError, match="too slow"):
        prose.generate(ROWS, pattern="((a{1000}){1000}){1000}")


def test_rules_are_stored_counted_and_lifted(lm, tmp_path, capsys):
    rules = {"max_chars": 38, "ban": "cheap", "require": "{name}"}
    memorise(PROSE, lm, out=tmp_path / "m", input="name:text", for_facts=False, quiet=False, **rules)
    assert "16 of 16 texts in 'text' break the rules" in capsys.readouterr().err
    assert graftlm.inspect(PROSE, "text", lm=lm, ban="cheap")["rules"]["text"]["broken"] == 8
    model = graftlm.load(tmp_path / "m")
    assert model.decoding["ban"] == ["cheap"] and "pattern" not in model.decoding
    assert "cheap" not in model.generate(ROWS[0], ban="zebra").text
    assert [result.text for result in model.generate(ROWS, ban=[], max_chars=0)] == [CAT, DOG]
    assert [row["problems"][0]["kind"] for row in graftlm.check(PROSE[:2], "text", model=model)] == ["rule"] * 2
    assert model.evaluate(PROSE[:2], metric="chrf")["rules_broken"] == 0
    with pytest.raises(GraftError, match="cannot all be met"):
        train(PROSE, lm, require="cheap", ban="cheap")


def test_the_command_takes_rules(made, cli, tmp_path):
    (tmp_path / "form.json").write_text(json.dumps(FORM))
    assert (
        cli("generate", made("prose"), "name=cat", "--max-chars", "text=20", "--ban", "-x")[1] == "The cat is small.\n"
    )
    jsonschema.validate(
        json.loads(cli("generate", made("prose"), "name=cat", "--schema", tmp_path / "form.json")[1]), FORM
    )
    assert list(json.loads(cli("generate", made("prose"), "name=cat", "--ban", "x", "--json")[1])) == [
        "text",
        "logprob",
        "finish_reason",
    ]
