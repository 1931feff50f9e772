"""Special tokens, spaces, prompts and chat templates."""

import pytest
from support import COLOURS, prepare, train
from tiny_lms import make_tokenizer, save_tiny_lm

import graftlm

BOS, EOS, END_OF_TURN = 1, 0, 3
ANSWERS = [{"word": "cat", "Answer": "yes"}, {"word": "dog", "Answer": "no"}] * 4


def lm_with(folder, *style, **options):
    return save_tiny_lm(folder / "lm", "llama", make_tokenizer(*style, **options))


@pytest.mark.parametrize("method", ["psa", "prefix"])
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("style", "count"), [("pieces", 1), ("bytes", 0)])
def test_bos_appears_once_if_the_tokenizer_adds_it(tmp_path, style, count, chat, method):
    model, plan, _ = prepare(COLOURS, lm_with(tmp_path, style, chat), method, prompt="the word")
    for inputs in ({"colour": "red"}, {}):
        ids = model.encode_rows([inputs]).ids[0] + plan.train[0].targets[0]
        assert ids.count(BOS) == count
        assert ids[:count] == [BOS] * count


def test_a_tokenizer_without_eos_is_refused(tmp_path):
    with pytest.raises(graftlm.GraftError, match="no end-of-text token"):
        prepare(COLOURS, lm_with(tmp_path, eos=None))


@pytest.mark.parametrize("method", ["psa", "prefix"])
@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_the_target_follows_the_cue_as_in_running_text(tmp_path, style, method):
    folder = lm_with(tmp_path, style)
    model, plan, _ = prepare(ANSWERS, folder, method, target="Answer")
    tokenizer = model.template.tokenizer.pretrained
    source, target = model.encode_rows([{"word": "cat"}]).ids[0], plan.train[0].targets[0]
    assert source + target == [*tokenizer("word: cat\nAnswer: yes")["input_ids"], EOS]
    assert len(target) == 2
    trained = train(ANSWERS, folder, method, target="Answer")
    result = trained.generate({"word": "cat"})
    assert (result.text, result.tokens) == ("yes", [" yes", "</s>"])
    assert result.logprob == pytest.approx(trained.score({"word": "cat"}, "yes").logprob, abs=1e-5)


def test_a_chat_lm_gets_its_own_template_and_stops_at_the_end_of_its_turn(tmp_path):
    folder = lm_with(tmp_path, chat=True)
    model, plan, _ = prepare(COLOURS, folder, prompt="one word")
    tokenizer = make_tokenizer(chat=True)
    turn = [{"role": "user", "content": "one word\ncolour: red"}]
    expected = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    assert model.encode_rows([{"colour": "red"}]).ids[0] == expected
    assert plan.train[0].targets[0][-1] == END_OF_TURN
    train(COLOURS, folder, prompt="one word", out=tmp_path / "model")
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


@pytest.mark.parametrize("method", ["psa", "prefix", "shallow-fusion"])
def test_padding_rows_of_the_vocabulary_are_kept_and_never_written(tmp_path, method):
    size = len(make_tokenizer())
    train(COLOURS, save_tiny_lm(tmp_path / "lm", spare_rows=200), method, steps=1, out=tmp_path / "model")
    model = graftlm.load(tmp_path / "model")
    assert len(model._model.lm.model.get_input_embeddings().weight) == size + 200
    result = model.generate({"colour": "red"}, temperature=5, n=20, max_new_tokens=20, seed=0)
    assert all(token for candidate in result.candidates for token in candidate.tokens)  # Padding has no text.
    assert model._model.method.start(model._model.encode_rows([{}]), 1).scores.shape == (1, size)
