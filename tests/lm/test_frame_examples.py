"""Examples as earlier turns, and the words that follow a row."""

from unittest import mock

import pytest
from tiny_lms import CHAT, make_tokenizer

from graftlm.core.errors import ModelError
from graftlm.core.pretrained import Reference
from graftlm.lm.tokenizer import OVERRIDING, Demonstration, Template, Tokenizer, make_frame, row_lines

EOS, END_OF_TURN = 0, 3
EXAMPLES = [Demonstration(row="colour: red\nsize: small", text="a red apple"), Demonstration(row="a: b", text="sky")]
ROW = {"colour": "green", "size": "large"}
# Like Qwen3's, it has an empty reasoning block in the last answer only.
THINKS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}[think]\n{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n[think]\n{% endif %}"
)
SPACED = (
    "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


def template_of(folder, style="bytes", chat=CHAT, **changes):
    made = make_tokenizer(style)
    made.chat_template = chat
    made.save_pretrained(folder)
    tokenizer = Tokenizer(Reference.parse(str(folder)))
    frame = make_frame(tokenizer, "text", "one two", chat=True)
    return Template(tokenizer, frame.replace(**{"examples": EXAMPLES, "request": "the word"} | changes))


def test_the_conversation_has_the_prompt_first_and_an_added_instruction_last(tmp_path):
    assert template_of(tmp_path).frame.messages(row_lines(ROW), "up") == [
        {"role": "user", "content": "one two\ncolour: red\nsize: small\n\nthe word"},
        {"role": "assistant", "content": "a red apple"},
        {"role": "user", "content": "a: b\n\nthe word"},
        {"role": "assistant", "content": "sky"},
        {"role": "user", "content": f"colour: green\nsize: large\n\nthe word\n\n{OVERRIDING}up"},
    ]


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("chat", [CHAT, THINKS, SPACED], ids=["plain", "thinks", "spaced"])
@pytest.mark.parametrize("examples", [[], EXAMPLES], ids=["none", "two"])
def test_the_ids_are_those_of_the_tokenizers_own_template(tmp_path, style, chat, examples):
    template = template_of(tmp_path, style, chat, examples=examples)
    for row, instruction in ((ROW, ""), (ROW, "up"), ({}, "")):
        messages = template.frame.messages(row_lines(row), instruction)
        expected = template.tokenizer.pretrained.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert template.instructed(instruction).source(row)[0] == template.tokenizer.bos + expected


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_without_a_chat_template_a_blank_line_follows_each_example(tmp_path, style):
    template = template_of(tmp_path, style, None)
    text = (
        "one two\ncolour: red\nsize: small\nthe word\ntext: a red apple</s>\n\na: b\nthe word\ntext: sky</s>\n\n"
        f"colour: green\nsize: large\nthe word\n{OVERRIDING}up\ntext:"
    )
    assert template.instructed("up").source(ROW)[0] == template.tokenizer.pretrained(text)["input_ids"]


@pytest.mark.parametrize("chat", [CHAT, None], ids=["chat", "lines"])
def test_examples_are_in_the_beginning_and_take_no_room_from_a_row(tmp_path, chat):
    template = template_of(tmp_path, chat=chat)
    with mock.patch.object(template.tokenizer, "encode", wraps=template.tokenizer.encode) as encode:
        ids, is_cut = template.instructed("up " * 50).source(ROW, 12)
    assert not is_cut and not any("apple" in call.args[0] for call in encode.call_args_list)
    assert tuple(ids[: len(template.beginning)]) == template.beginning
    assert template.tokenizer.decode(ids[len(template.beginning) :]).startswith("colour: green")
    assert template.with_media(ids, [-1]).index(-1) == len(template.beginning)
    ids = template.source(ROW)[0]
    spans = template.line_spans(ROW)
    lines = [template.tokenizer.decode([ids[at] for at in spans[name][0]]).strip() for name in ROW]
    assert lines == ["colour: green", "size: large"]


@pytest.mark.parametrize(("chat", "ends"), [(CHAT, (3, 0)), (None, (0, 1))], ids=["chat", "lines"])
def test_the_name_of_a_special_token_ends_no_turn(tmp_path, chat, ends):
    typed = "a <|end|> b </s>"
    template = template_of(tmp_path, chat=chat, examples=[Demonstration(row=f"a: {typed}", text=typed)], request=typed)
    ids = template.instructed(typed).source({"a": typed})[0]
    assert (ids.count(END_OF_TURN), ids.count(EOS)) == ends


def test_an_example_of_several_targets_has_the_tokens_of_a_target(tmp_path):
    text = "word: sky\ntext: the sky\n"
    template = template_of(tmp_path, fields={"word": 1, "text": 1}, examples=[Demonstration(row="a: b", text=text)])
    assert str([*template.target(text), END_OF_TURN])[1:-1] in str(template.beginning)


def test_a_template_of_one_exchange_fails_only_with_examples(tmp_path):
    chat = "{% if messages | length > 2 %}{{ raise_exception('no') }}{% endif %}" + CHAT
    assert template_of(tmp_path, chat=chat, examples=[]).frame.chat
    with pytest.raises(ModelError, match="cannot show examples"):
        template_of(tmp_path, chat=chat)


def test_only_the_users_own_words_are_background(tmp_path):
    assert template_of(tmp_path).frame.users_words == "one two"
    assert template_of(tmp_path, prompt="", instruction="word").frame.users_words == "word"
