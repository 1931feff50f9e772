"""Conversations in every spelling, and answers that the data marks as bad."""

import base64
import json

import pyarrow as pa
import pytest
from chunking import in_chunks
from exports import NAMES, dataset, pairs, write_lines
from media_samples import image_bytes, noise
from servers import serving
from support import train

import graftlm
from graftlm.core.errors import GraftError
from graftlm.tables.layouts.turns import read_turns, with_answer

USUAL = ("system", "user", "assistant")


def spelling(make, roles=USUAL):
    """Gives a function from a role's usual name and a text to a message."""
    return lambda role, text: make(roles[USUAL.index(role)], text)


def in_parts(make_part, key="content", roles=USUAL):
    return spelling(lambda role, text: {"role": role, key: [make_part(role, text)]}, roles)


LANGCHAIN = ("system", "human", "ai")
SPELLINGS = {
    "openai": spelling(lambda role, text: {"role": role, "content": text}),
    "value parts": in_parts(lambda _, text: {"type": "text", "value": text}),
    "spelled parts": spelling(
        lambda role, text: {"role": role, "content": json.dumps([{"type": "text", "text": text}])}
    ),
    "responses": in_parts(lambda role, text: {"type": "output_text" if role[0] == "a" else "input_text", "text": text}),
    "assistants": in_parts(lambda _, text: {"type": "text", "text": {"value": text, "annotations": []}}),
    "bedrock": in_parts(lambda _, text: {"text": text}),
    "gemini": in_parts(lambda _, text: {"text": text}, "parts", ("system", "user", "model")),
    "gemini's texts": in_parts(lambda _, text: text, "parts", ("system", "user", "model")),
    "sharegpt": spelling(lambda role, text: {"from": role, "value": text}, ("system", "human", "gpt")),
    "cohere": spelling(lambda role, text: {"role": role, "message": text}, ("SYSTEM", "USER", "CHATBOT")),
    "speakers": spelling(lambda role, text: {"speaker": role, "text": text}, ("system", "customer", "agent")),
    "chatgpt": spelling(
        lambda role, text: {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}}
    ),
    "langchain": spelling(lambda role, text: {"type": role, "content": text}, LANGCHAIN),
    "langchain's dicts": spelling(lambda role, text: {"type": role, "data": {"content": text}}, LANGCHAIN),
    "langchain's pairs": spelling(lambda role, text: [role, text], LANGCHAIN),
    "langchain's dumps": spelling(
        lambda role, text: {"lc": 1, "type": "constructor", "id": ["x", f"{role}Message"], "kwargs": {"content": text}},
        ("System", "Human", "AI"),
    ),
}
say, gemini = SPELLINGS["openai"], SPELLINGS["gemini"]


def talk(spell, name):
    said = [("system", f"Be {name}."), ("user", "Hi"), ("assistant", f"{name}!"), ("user", f"Who is {name}?")]
    return [spell(*turn) for turn in (*said, ("assistant", f"A {name} hat"))]


ASH = {"system": "Be Ash.", "history": "user: Hi\nassistant: Ash!", "user": "Who is Ash?"}, ["A Ash hat"]


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_example_and_takes_an_answer(spell):
    for stored in (list, json.dumps):
        assert pairs([{"chat": stored(talk(spell, name))} for name in NAMES], "chat")[0] == ASH
    filled = with_answer(talk(spell, "Ash")[1:2], "Hello")
    assert [(turn.role, turn.text) for turn in read_turns(filled)] == [("user", "Hi"), ("assistant", "Hello")]
    assert type(filled[0]) is type(filled[1])


@pytest.mark.parametrize("name", ["openai", "value parts", "responses", "bedrock", "gemini", "sharegpt", "cohere"])
def test_an_answer_is_added_in_the_spelling_of_the_other_turns(name):
    whole = talk(SPELLINGS[name], "Ash")
    assert with_answer(whole[:-1], "A Ash hat") == whole


def test_a_message_may_hold_a_question_and_its_answer():
    def row(name):
        first = {"system": f"Be {name}.", "human": "Hi", "assistant": f"{name}!"}
        return {"chat": [first, {"human": f"Who is {name}?", "assistant": f"A {name} hat"}]}

    assert pairs(list(map(row, NAMES)), "chat")[0] == ASH


@pytest.mark.parametrize(
    ("column", "spell"),
    [
        ("systemInstruction", lambda text: gemini("system", text)),
        ("system_instruction", lambda text: {"parts": {"text": text}}),
        ("system", lambda text: [{"text": text}]),
        ("instructions", str),
    ],
)
def test_a_system_prompt_may_stand_beside_the_turns(column, spell):
    rows = [{column: spell(f"Be {name}."), "contents": talk(gemini, name)[1:]} for name in NAMES]
    inputs = {column if key == "system" else key: text for key, text in ASH[0].items()}
    assert pairs(rows, "contents")[0] == (inputs, ASH[1])


def test_a_conversation_within_an_object_is_read_filled_and_served(tmp_path, lm):
    def row(name, end=None):
        system = {"parts": [{"text": f"Be {name}."}]}
        return {"request": {"systemInstruction": system, "contents": talk(gemini, name)[1:end]}}

    assert list(pairs(list(map(row, NAMES)), "request.contents")[0][0].values()) == list(ASH[0].values())
    model = train(list(map(row, NAMES[:2])), lm, target="request.contents", out=tmp_path / "m")
    model.generate(write_lines(tmp_path / "new.jsonl", [row("Bay", -1)]), out=tmp_path / "o.jsonl", only_missing=True)
    assert json.loads((tmp_path / "o.jsonl").read_text()) == row("Bay")
    with serving(tmp_path / "m") as client:
        answer = client.post("/v1/chat/completions", json={"messages": talk(say, "Bay")[:-1]}).json()
    assert (answer["choices"][0]["message"]["content"], answer.get("warnings", [])) == ("A Bay hat", [])


def test_preference_pairs_teach_the_preferred_answer():
    def row(name):
        outputs = {"preferred_output": talk(say, name)[-1:], "non_preferred_output": say("assistant", f"No {name}")}
        return {"input": {"messages": talk(say, name)[:-1]}} | outputs

    inputs, texts = pairs(list(map(row, NAMES)), "preferred_output")[0]
    assert (sorted(inputs.values()), texts) == (sorted(ASH[0].values()), ASH[1])


@pytest.mark.parametrize(
    "part", [{"type": "text", "words": "x"}, {"type": "document"}, {"size": 3}, {"inlineData": {"mimeType": "a/pdf"}}]
)
@pytest.mark.parametrize("target", ["chat", "text"])
def test_a_part_that_cannot_be_read_is_an_error(part, target):
    rows = [{"chat": [say("user", name), say("assistant", [part])], "text": name} for name in NAMES]
    with pytest.raises(GraftError, match=r"row 1, column 'chat': a message's .* cannot be read"):
        pairs(rows, target)


def test_reasoning_is_left_out_with_a_count_and_a_tools_result_is_no_question(capsys):
    def row(name):
        result = {"type": "tool_result", "content": [{"type": "text", "text": name}]}
        answer = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": f"A {name} hat"}]
        call = say("assistant", [{"type": "tool_use", "name": "look"}])
        return {"chat": [say("user", ["Who?"]), call, say("user", [result]), say("assistant", answer)]}

    history = 'user: Who?\nassistant: {"type": "tool_use", "name": "look"}\ntool: Ash'
    assert pairs(list(map(row, NAMES)), "chat")[0] == ({"history": history}, ["A Ash hat"])
    assert "left out 12 part(s) that hold a model's reasoning" in capsys.readouterr().err


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        lambda data: {"inline_data": {"mime_type": "image/png", "data": data}},
        lambda data: {"image": {"format": "png", "source": {"bytes": data}}},
        lambda data: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
    ],
)
def test_pictures_are_found_in_every_spelling_and_among_arrows_nulls(part):
    def row(seed, name):
        picture = part(base64.b64encode(image_bytes(noise(seed, (8, 8)))).decode())
        return {"chat": [say("user", [picture, {"text": name}]), say("assistant", [{"text": f"A {name} hat"}])]}

    found = dataset(pa.Table.from_pylist([row(*each) for each in enumerate(NAMES)]), "chat")
    assert (found.schema.inputs["image"][0], found.parsed.broken) == ("image", [])


def test_the_server_reads_any_spelling_for_a_model_of_a_plain_table(colours):
    with serving(colours) as client:
        for spell in SPELLINGS.values():
            if isinstance(message := spell("user", "blue"), dict):
                answer = client.post("/v1/chat/completions", json={"messages": [message]}).json()
                assert answer["choices"][0]["message"]["content"] == "sky"


def test_questions_are_not_taught_for_want_of_roles_or_by_a_dotted_target():
    with pytest.raises(GraftError, match="the roles 'q', 'a' do not say who asks"):
        pairs([{"chat": [say("user", name) | {"role": role} for role in "qa"]} for name in NAMES], "chat")
    rows = [{"chat": talk(say, name)} for name in NAMES]
    with pytest.raises(GraftError, match=r"would teach the questions in 'chat' too\. Give --target chat"):
        pairs(rows, "chat.content")
    assert len(pairs(rows, "chat.content", as_is="chat")) == 60


@pytest.mark.parametrize(
    "content",
    [
        {"title": "Hat", "content": "Warm"},
        {"intent": "buy", "slots": ["hat"]},
        '[{"type": "text", "text": "Hat", "bold": true}]',
        '[{"type": "text", "label": "Name"}]',
    ],
)
def test_an_answer_that_is_json_of_the_users_own_is_taught_whole(content):
    [text] = pairs([{"chat": [say("user", name), say("assistant", content)]} for name in NAMES], "chat")[0][1]
    assert text == (content if isinstance(content, str) else json.dumps(content))


def test_an_answer_without_words_keeps_its_fields_and_parts():
    question, thought = say("user", "Hi"), {"type": "thinking", "thinking": "Hm"}
    assert with_answer([question, say("assistant", "") | {"id": 7}], "Ho")[1] == say("assistant", "Ho") | {"id": 7}
    filled = with_answer([question, say("assistant", [thought])], "Ho")
    assert filled[1:] == [say("assistant", [thought, {"type": "text", "text": "Ho"}])]


def test_lists_that_are_no_conversations_stay_text():
    rows = [{"specs": [{"type": "model", "value": name}], "text": f"A {name} hat"} for name in NAMES]
    assert pairs(rows)[0][0] == {"specs": '[{"type": "model", "value": "Ash"}]'}
    rows = [{"note": name, "text": json.dumps(say("user", name))} for name in NAMES]
    assert pairs(rows)[0][1] == [rows[0]["text"]]


def rated(make, column, good, bad):
    """A third of the answers are bad."""
    return [make(name) | {column: bad if place % 3 == 0 else good} for place, name in enumerate(NAMES)]


def chat(name):
    return {"text": talk(say, name)[3:]}


def plain(question, target="text"):
    return lambda name: {question: f"Who is {name}?", target: f"A {name} hat"}


@pytest.mark.parametrize(
    ("make", "column", "good", "bad"),
    [
        (chat, "label", True, False),
        (chat, "kto_tag", "True", "False"),
        (chat, "rating", 1, -1),
        (chat, "rating", "neutral", "bad"),
        (chat, "status", "completed", "cancelled"),
        (chat, "feedback", None, "thumbs_down"),
        (chat, "userFeedback.value", "thumbsUp", "thumbsDown"),
        (plain("name", "copy.responses"), "copy.responses.status", ["submitted"], ["discarded"]),
        (plain("prompt", "completion"), "label", True, False),
        (plain("question", "answer"), "disliked", 0, 1),
        (plain("name"), "feedback", "👍", "👎"),
        (plain("name"), "text_status", "submitted", "discarded"),
    ],
)
def test_answers_that_are_marked_as_bad_are_left_out_with_a_count(make, column, good, bad, capsys):
    rows = rated(make, column, good, bad)
    found = dataset(rows, target := list(make(""))[-1], valid=rows[:2])
    assert [item.references[0][2:-4] for item in found.parsed.examples] == [n for at, n in enumerate(NAMES) if at % 3]
    assert (found.parsed.bad, len(found.valid), len(found.schema.inputs)) == (4, 1, 1)
    assert f"Left out 1 row(s) whose target is marked as bad or cancelled in {column!r}" in capsys.readouterr().err
    assert len(pairs(rows, target, as_is="ratings")) == len(pairs(rows, target, kind=f"{column}:label")) == 12


@pytest.mark.parametrize(
    ("make", "column", "good", "bad"),
    [
        (plain("name"), "label", True, False),
        (plain("name", "review"), "liked", True, False),
        (plain("name", "review"), "review_label", True, False),
        (plain("name", "review"), "rating", "thumbs_up", "thumbs_down"),
        (plain("question", "answer"), "label", True, False),
        (plain("question", "tutor_reply"), "is_correct", True, False),
        (plain("query", "reply"), "approved", "yes", "no"),
        (plain("review", "response"), "thumbs_up", True, False),
        (plain("question", "reply"), "status", "shipped", "cancelled"),
        (plain("prompt", "completion"), "label", "positive", "negative"),
        (chat, "rating", 5, 1),
    ],
)
def test_a_column_that_describes_the_row_leaves_out_nothing(make, column, good, bad):
    found = pairs(rated(make, column, good, bad), list(make(""))[-1])
    assert len(found) == 12 and column in found[0][0]


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"train": False},
        {"feedback": "thumbs_down"},
        {"status": "incomplete"},
        {"annotation": {"rating": -1}},
    ],
)
def test_a_turn_may_carry_the_mark(mark, capsys):
    rows = [{"chat": [*talk(say, name), say("user", "Sure?"), say("assistant", "No") | mark]} for name in NAMES]
    assert pairs(rows, "chat")[0] == ASH
    assert "left out 12 answer(s)" in capsys.readouterr().err


def test_cancelled_annotations_are_left_out_and_their_bookkeeping_is_no_input(lm):
    def task(place, name):
        result = [{"from_name": "copy", "value": {"text": [f"A {name} hat"]}}]
        annotation = {"completed_by": place % 2, "result": result, "was_cancelled": place < 3, "lead_time": place / 3}
        return {"annotations": [annotation], "data": {"name": name, "label": place > 5}, "comment_count": place % 4}

    report = graftlm.inspect([task(*each) for each in enumerate(NAMES)], "annotations.result.value.text", lm=lm)
    assert (report["usable_rows"], report["bad_targets"], list(report["inputs"])) == (9, 3, ["data.name", "data.label"])


def test_a_large_table_loses_its_bad_answers_and_generation_keeps_every_row(tmp_path, lm):
    rows = rated(plain("prompt", "completion"), "label", True, False)
    with in_chunks():
        assert dataset(write_lines(tmp_path / "rows.jsonl", rows * 5), "completion").parsed.bad == 20
    assert len(train(rows, lm, target="completion", steps=1).generate(rows, max_new_tokens=1)) == 12
