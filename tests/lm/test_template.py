"""Special tokens, spaces, prompts and chat templates."""

import json
import re

import pytest
from briefly import train_briefly
from servers import serving
from support import COLOURS, overfit, prepare
from tiny_lms import make_tokenizer, save_tiny_lm

import graftlm
from graftlm.core.pretrained import Reference
from graftlm.lm.tokenizer import Template, Tokenizer, make_frame

BOS, EOS, END_OF_TURN = 1, 0, 3
ANSWERS = [{"word": "cat", "Answer": "yes"}, {"word": "dog", "Answer": "no"}] * 4


def lm_with(folder, *style, **options):
    return save_tiny_lm(folder / "lm", "llama", make_tokenizer(*style, **options), num_hidden_layers=2)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("style", "count"), [("pieces", 1), ("bytes", 0)])
def test_bos_appears_once_if_the_tokenizer_adds_it(tmp_path, style, count, chat):
    model, plan, _ = prepare(COLOURS, lm_with(tmp_path, style, chat), prompt="the word")
    for inputs in ({"colour": "red"}, {}):
        ids = model.encode_rows([inputs]).ids[0] + plan.train[0].targets[0]
        assert ids.count(BOS) == count
        assert ids[:count] == [BOS] * count


def test_a_tokenizer_without_eos_is_refused(tmp_path):
    with pytest.raises(graftlm.GraftError, match="no end-of-text token"):
        prepare(COLOURS, lm_with(tmp_path, eos=None))


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_the_target_follows_the_cue_as_in_running_text(tmp_path, style):
    folder = lm_with(tmp_path, style)
    model, plan, _ = prepare(ANSWERS, folder, target="Answer")
    tokenizer = model.template.tokenizer.pretrained
    source, target = model.encode_rows([{"word": "cat"}]).ids[0], plan.train[0].targets[0]
    assert source + target == [*tokenizer("word: cat\nAnswer: yes")["input_ids"], EOS]
    assert len(target) == 2
    trained = overfit(ANSWERS, folder, target="Answer", lr=1e-2, steps=25)
    result = trained.generate({"word": "cat"})
    assert (result.text, result.tokens) == ("yes", [" yes", "</s>"])
    assert result.logprob == pytest.approx(trained.score({"word": "cat"}, "yes").logprob, abs=1e-5)


def test_a_chat_lm_gets_its_own_template_and_stops_at_the_end_of_its_turn(tmp_path):
    folder = lm_with(tmp_path, chat=True)
    model, plan, _ = prepare(COLOURS, folder, prompt="one word")
    tokenizer = make_tokenizer(chat=True)
    turn = [{"role": "user", "content": "colour: red\n\none word"}]
    expected = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    assert model.encode_rows([{"colour": "red"}]).ids[0] == expected
    assert plan.train[0].targets[0][-1] == END_OF_TURN
    overfit(COLOURS, folder, prompt="one word", lr=1e-2, steps=25, out=tmp_path / "model")
    result = graftlm.load(tmp_path / "model").generate({"colour": "blue"})
    assert (result.text, result.finish_reason) == ("sky", "stop")


@pytest.mark.parametrize("chat", [False, True])
def test_a_special_token_typed_in_a_cell_stays_text(tmp_path, chat):
    rows = [{"note": "a <|end|> b </s>", "text": "c </s> d <|end|>"}]
    model, plan, _ = prepare(rows, lm_with(tmp_path, chat=chat))
    source, target = model.encode_rows([plan.train[0].example.inputs]).ids[0], plan.train[0].targets[0]
    assert (source.count(END_OF_TURN), source.count(EOS)) == (int(chat), 0)
    assert not {EOS, END_OF_TURN} & set(target[:-1])
    assert model.template.text(target) == rows[0]["text"]


@pytest.mark.parametrize("method", ["psa", "shallow-fusion"])
def test_padding_rows_of_the_vocabulary_are_kept_and_never_written(tmp_path, method):
    size = len(make_tokenizer())
    train_briefly(COLOURS, save_tiny_lm(tmp_path / "lm", spare_rows=200), method, out=tmp_path / "model")
    model = graftlm.load(tmp_path / "model")
    assert len(model._model.lm.model.get_input_embeddings().weight) == size + 200
    result = model.generate({"colour": "red"}, temperature=5, n=20, max_new_tokens=20, seed=0)
    assert all(token for candidate in result.candidates for token in candidate.tokens)  # Padding has no text.
    assert model._model.method.start(model._model.encode_rows([{}]), 1).scores.shape == (1, size)


def with_ends(folder, family, config, generation, eos="</s>"):
    """A tiny LM whose template ends a turn with <|end|>, and whose files name these ends of a text."""
    save_tiny_lm(folder, family, make_tokenizer(chat=True, eos=eos), eos_token_id=config)
    (path := folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    if generation is None:
        path.unlink()
    return folder


@pytest.mark.parametrize(
    ("files", "settings", "is_used"),
    [
        (("qwen3", EOS, EOS), {}, False),  # Qwen3-0.6B-Base
        (("qwen3", EOS, None), {}, False),
        (("qwen3", EOS, EOS), {"chat": True}, True),
        (("qwen3", EOS, None, "<|end|>"), {}, True),
        (("llama", EOS, [EOS, END_OF_TURN]), {}, True),
        (("llama", END_OF_TURN, None), {}, True),
        (("gemma2", EOS, EOS), {}, True),
    ],
)
def test_a_template_is_used_only_if_the_lm_learned_its_end(tmp_path, files, settings, is_used):
    plan = prepare(COLOURS, with_ends(tmp_path, *files), **settings)[1]
    assert (plan.spec.frame.chat, plan.train[0].targets[0][-1]) == (is_used, END_OF_TURN if is_used else EOS)
    assert any("chat template is not used" in choice for choice in plan.choices) != is_used


def test_a_run_that_began_with_a_base_lms_template_keeps_it(tmp_path):
    folder = with_ends(tmp_path / "lm", "qwen3", EOS, EOS)
    train_briefly(COLOURS, folder, chat=True, out=tmp_path / "m")
    assert train_briefly(COLOURS, folder, out=tmp_path / "m", resume=True)._model.spec.frame.chat


def long_chat(word, said="no"):
    small_talk = [{"role": ("user", "assistant")[at % 2], "content": f"cat {at}\ndog"} for at in range(60)]
    turns = [("system", f"{word} " * 12), ("user", word), ("assistant", said), ("user", f"a {word} cat " * 4)]
    system, *last = ({"role": role, "content": text} for role, text in turns)
    return [system, *small_talk, *last]


def chats(said="no"):
    answers = (("red", "apple"), ("blue", "sky"))
    return [{"text": [*long_chat(word, said), {"role": "assistant", "content": text}]} for word, text in answers]


@pytest.mark.parametrize("settings", [{}, {"method": "prefix", "segments": True}])
def test_a_history_loses_its_oldest_turns_first(lm, settings):
    model, plan, _ = prepare(chats(), lm, max_source_tokens=110, **settings)
    ids = model.encode_rows([plan.train[0].example.inputs]).ids[0]
    system, history, question = re.split(r"\nhistory: |\nuser: (?=a )", model.template.tokenizer.decode(ids))
    assert (system, question) == ("system:" + " red" * 12, "a red cat " * 3 + "a red cat\ntext:")
    assert re.fullmatch(r"((user|assistant): cat 5\d\ndog\n)+user: red\nassistant: no", history)
    assert 90 < len(ids) - model.template.overhead <= 110


@pytest.mark.parametrize(("style", "chat"), [("bytes", False), ("bytes", True), ("pieces", False), ("pieces", True)])
@pytest.mark.parametrize("fields", [{}, {"title": 1, "text": 1}])
def test_every_row_begins_with_the_whole_prompt(tmp_path, style, chat, fields):
    make_tokenizer(style, chat).save_pretrained(tmp_path)
    tokenizer, prompt = Tokenizer(Reference.parse(str(tmp_path))), "one two three " * 200 + "up"
    frame = make_frame(tokenizer, "text", prompt, chat)
    template = Template(tokenizer, frame.for_fields(fields) if fields else frame, {"history": True})
    assert tokenizer.decode(template.beginning).endswith(f"{prompt}\n")
    history = "system: red\n" + "user: cat\nassistant: dog\n" * 50 + "user: sky"
    for row in ({"note": "cat"}, {"note": "cat " * 99, "size": "small"}, {"system": "red", "history": history}):
        assert tuple(template.source(row, 40)[0][: len(template.beginning)]) == template.beginning


def test_a_long_last_turn_gives_way_to_the_question(lm):
    model, plan, _ = prepare(chats("up " * 300), lm, max_source_tokens=56)
    text = model.template.tokenizer.decode(plan.train[0].example.inputs.ids)
    assert re.fullmatch(r"system:( red){12}\nhistory: assistant:( up)+\nuser:( a red cat){4}\ntext:", text)


@pytest.mark.parametrize("column", ["history", "chat"])
def test_a_column_with_all_turns_keeps_the_last(lm, column):
    cell = long_chat if column == "chat" else lambda word: "dog: cat\n" * 200 + f"dog: a {word} cat"
    rows = [{column: cell(word), "text": word} for word in ("red", "blue")]
    model, plan, _ = prepare(rows, lm, input=f"{column}:text", max_source_tokens=70)
    text = model.template.tokenizer.decode(plan.train[0].example.inputs.ids)
    assert text.endswith("a red cat\ntext:") and text.startswith("chat: system: red") == (column == "chat")


def test_a_history_that_is_no_dialogue_keeps_its_start(lm):
    rows = [{"history": f"a {word} cat\n" + "dog\n" * 200, "text": word} for word in ("red", "blue")]
    model, plan, _ = prepare(rows, lm, input="history:text", max_source_tokens=70)
    assert model.template.tokenizer.decode(plan.train[0].example.inputs.ids).startswith("history: a red cat")


def test_a_long_system_prompt_leaves_room_for_the_newest_turns(lm):
    rows = [{"text": [{"role": "system", "content": "up " * 300}, *row["text"][1:]]} for row in chats()]
    model, plan, _ = prepare(rows, lm, max_source_tokens=110)
    text = model.template.tokenizer.decode(plan.train[0].example.inputs.ids)
    assert text.startswith("system: up up") and "assistant: no\nuser: a red cat" in text


def test_a_list_of_earlier_turns_loses_its_first_items(lm):
    rows = [{"history": [["cat", "dog"]] * 99 + [["a", word]], "text": f"{word} up"} for word in ("red", "blue")]
    model, plan, _ = prepare(rows, lm, input="history:text", max_source_tokens=70)
    text = model.template.tokenizer.decode(plan.train[0].example.inputs.ids)
    assert json.loads(text.removeprefix("history:").removesuffix("text:"))[-2:] == [["cat", "dog"], ["a", "red"]]


def test_a_stored_model_and_its_server_keep_the_newest_turns(lm, tmp_path):
    train_briefly(chats(), lm, max_source_tokens=70, out=tmp_path / "m")
    whole, oldest_changed = long_chat("red"), long_chat("red")
    oldest_changed[1] = {"role": "user", "content": "the sky is blue"}
    asked = [whole, oldest_changed, long_chat("red", "yes")]
    with serving(tmp_path / "m") as client:
        bodies = ({"messages": each, "logprobs": True, "max_tokens": 2, "min_new_tokens": 2} for each in asked)
        scores = [client.post("/v1/chat/completions", json=body).json()["choices"][0]["logprobs"] for body in bodies]
    assert scores[0] == scores[1] != scores[2]
