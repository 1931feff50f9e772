"""OpenAI's routes, through its own client."""

import json

import openai
import pytest
from servers import BRIEF, PHOTO, SHOP, SOUND, encoded, generate, serving
from support import train

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of completions


@pytest.fixture
def api(client):
    return openai.OpenAI(base_url=f"{client.address}/v1", api_key="none", max_retries=0)


def user(*content):
    return [{"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}]


def test_models_are_listed(api):
    assert [model.id for model in api.models.list()] == ["colours", "shop", "odd", "signs"]
    assert api.models.retrieve("shop").owned_by == "graftlm"


@pytest.mark.parametrize("prompt", ["blue", "Colour: blue", '{"colour": "blue"}'])
def test_a_prompt_is_the_one_input_or_names_it(api, prompt):
    assert api.completions.create(model="colours", prompt=prompt).choices[0].text == "sky"
    [choice] = api.chat.completions.create(model="colours", messages=user(prompt)).choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "sky", "stop")


def test_several_prompts_and_candidates_are_counted(api, client):
    reply = api.completions.create(model="colours", prompt=["red", "blue"], n=2, temperature=0.01, logprobs=0)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(["apple", "apple", "sky", "sky"])
    )
    written = sum(len(choice.logprobs.tokens) + 1 for choice in reply.choices)  # and each one's end
    model = client.state.models["colours"].model
    read = sum(len(model.preprocessor.source({"colour": colour})[0]) + 16 for colour in ("red", "blue"))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, written)
    assert reply.usage.total_tokens == read + written


def test_lines_pictures_and_sounds_fill_their_columns(api, client):
    row = SHOP | {"note": "one\nand: two", "photo": [encoded(PHOTO)] * 2, "sound": encoded(SOUND)}
    picture = {"type": "image_url", "image_url": {"url": encoded(PHOTO, "image/png")}}
    sound = {"type": "input_audio", "input_audio": {"data": encoded(SOUND), "format": "wav"}}
    text = {"type": "text", "text": "note: one\nand: two\nprice: 59.90"}
    messages = [{"role": "system", "content": "size: S"}, *user(picture, text, sound, picture)]
    more = {"inputs": {"place": SHOP["place"]}, "beams": 2}
    reply = api.chat.completions.create(model="shop", messages=messages, logprobs=True, extra_body=more)
    wanted = generate(client, "shop", row, beams=2, logprobs=True)
    assert reply.choices[0].message.content == wanted["text"]
    assert reply.warnings == ["The line 'and: two' names no input, so it is part of 'note'."]
    assert [entry.logprob for entry in reply.choices[0].logprobs.content] == wanted["token_logprobs"]


@pytest.mark.parametrize("chat", [False, True])
def test_streams_join_to_the_whole_answer(api, chat):
    body = {"messages": user(json.dumps(SHOP))} if chat else {"prompt": json.dumps(SHOP)}
    body |= {"model": "shop", "n": 3, "temperature": 1, "seed": -5, "max_tokens": 40, "stop": ["e", "on"]}
    route = api.chat.completions if chat else api.completions
    whole = route.create(**body)
    *chunks, last = route.create(**body, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        text = "".join(part.delta.content if chat else part.text for part in parts)
        assert text == (choice.message.content if chat else choice.text) and "e" not in text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage, len({chunk.id for chunk in chunks})) == ([], whole.usage, 1)


def test_the_clients_own_accumulator_reads_a_stream(api):
    with api.chat.completions.stream(model="signs", messages=user("a"), logprobs=True) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.content, len(choice.logprobs.content)) == ("猫🙂é", 10)


def test_a_text_that_comes_in_one_chunk_has_its_log_probabilities_once(api):
    with api.chat.completions.stream(model="signs", messages=user("a"), logprobs=True, extra_body={"check": True}) as s:
        assert len(s.get_final_completion().choices[0].logprobs.content) == 10


def test_parts_of_characters_have_their_bytes_and_offsets(api):
    chat = api.chat.completions.create(model="signs", messages=user("a"), logprobs=True, top_logprobs=1).choices[0]
    assert b"".join(bytes(entry.bytes) for entry in chat.logprobs.content).decode() == "猫🙂é"
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in chat.logprobs.content)
    plain = api.completions.create(model="signs", prompt="a", logprobs=0).choices[0].logprobs
    assert plain.text_offset == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]  # the first token is a space


def test_harmless_keys_are_taken_and_every_chunk_has_usage(api):
    harmless = {"reasoning_effort": "none", "verbosity": "low", "functions": [], "function_call": "none"}
    body = {"model": "colours", "messages": user("red"), "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = (chunk.to_dict() for chunk in api.chat.completions.create(**body, **harmless))
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks) and last["usage"]["total_tokens"]


def test_the_likeliest_tokens_are_listed(api):
    body = {"model": "shop", "max_tokens": 5, "temperature": 0}
    chat = api.chat.completions.create(messages=user("size: S"), logprobs=True, top_logprobs=3, **body).choices[0]
    plain = api.completions.create(prompt="size: S", logprobs=3, **body).choices[0].logprobs
    assert chat.finish_reason == "length"
    for entry, token, top in zip(chat.logprobs.content, plain.tokens, plain.top_logprobs, strict=True):
        best, *others = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, pytest.approx(entry.logprob, abs=1e-4))
        assert len(others) == 2 and all(other.logprob < best.logprob for other in others)
        assert top[token] == entry.logprob


def test_the_tokens_end_where_the_text_does(api):
    body = {"model": "signs", "prompt": "b", "logprobs": 0, "top_p": 0, "best_of": 1}
    [choice] = api.completions.create(stop="click", **body).choices
    assert "".join(choice.logprobs.tokens) == choice.text == "<b on"


def test_what_is_not_read_is_said(api):
    messages = [{"role": "system", "content": "Be brief."}, *user("red"), {"role": "assistant", "content": "apple"}]
    reply = api.chat.completions.create(model="colours", messages=messages + user("blue"))
    assert (reply.choices[0].message.content, len(reply.warnings)) == ("sky", 2)


def test_a_dialogue_model_gets_the_turns_and_the_system_message(lm, tmp_path):
    rows = [{"persona": "a cat", "history": "yes\nno", "text": "ok"}, {"persona": "dog", "history": "a", "text": "up"}]
    train(rows, lm, out=tmp_path / "talk", input=["persona:text", "history:text"], steps=2, **BRIEF)
    messages = [{"role": "system", "content": "a cat"}, *user("one\ntwo"), {"role": "assistant", "content": "no"}]
    with serving(tmp_path / "talk", api_key="secret") as client:
        api = openai.OpenAI(base_url=f"{client.address}/v1", api_key="secret", max_retries=0)
        reply = api.chat.completions.create(model="talk", messages=messages + user("yes"), logprobs=True)
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="wrong").models.list()
        client.headers["Authorization"] = "Bearer secret"
        wanted = generate(client, "talk", {"persona": "a cat", "history": "one two\nno\nyes"}, logprobs=True)
    assert reply.choices[0].logprobs.content[0].logprob == wanted["token_logprobs"][0]


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ({"model": "gpt"}, openai.NotFoundError, "no model 'gpt'"),
        ({"messages": user("red shoes")}, openai.BadRequestError, "several inputs"),
        ({"messages": user({"type": "image_url", "image_url": {"url": "a.png"}})}, openai.BadRequestError, "no path"),
        ({"messages": user({"type": "file", "file": {}})}, openai.BadRequestError, "cannot be read"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, openai.BadRequestError, "last message"),
        ({"messages": user('{"size": "S", "prise": 1}')}, openai.BadRequestError, "Did you mean 'price'"),
        ({"messages": user("12:30 ok\n" * 10**5)}, openai.BadRequestError, "the limit is 600,000"),
        ({"frequency_penalty": 1}, openai.BadRequestError, "repetition_penalty"),
        ({"top_logprobs": 2}, openai.BadRequestError, "without logprobs"),
        ({"max_completion_tokens": 5000, "stream": True}, openai.BadRequestError, "at most 1024"),
    ],
)
def test_errors_have_openais_shape(api, body, error, words):
    with pytest.raises(error, match=words) as caught:
        api.chat.completions.create(**{"model": "shop", "messages": user("size: S"), "presence_penalty": 0} | body)
    assert (caught.value.type, set(caught.value.body)) == (
        "invalid_request_error",
        {"message", "type", "param", "code"},
    )
