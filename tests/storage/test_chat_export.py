"""An exported model gets its training prompt from the same messages, in each engine's own template."""

import os
import shutil

import pytest
from briefly import train_briefly
from llama_cpp import PROGRAM, llama_server, ollama
from support import prepare
from tiny_lms import make_tokenizer, save_tiny_lm
from transformers import AutoTokenizer

SAID = [
    [("system", "Be small."), ("user", " red\n"), ("assistant", "one\ntwo "), ("user", 'a "{{ cat }}" 猫')],
    [("user", "blue")],
    [("developer", "Be large."), ("user", "up: down\n\nup")],
    [("user", "a"), ("assistant", "no"), ("tool", "five"), ("user", "low"), ("assistant", "ok"), ("user", "dog")],
]
CHATS = [[{"role": role, "content": text} for role, text in said] for said in SAID]
LINES = [{"role": "user", "content": "user: blue"}]


def in_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


@pytest.fixture(scope="module", params=["messages", "prompt"])
def trained(request, tmp_path_factory):
    """Gives the folder of both exports, and each list of messages with the prompt that training made of it."""
    folder, is_whole = tmp_path_factory.mktemp("chat"), request.param == "messages"
    answers = [[{"role": "assistant", "content": f"text {place}"}] for place in range(len(CHATS))]
    rows = [
        {"text": chat + answer} if is_whole else {"prompt": chat, "text": answer}
        for chat, answer in zip(CHATS, answers, strict=True)
    ]
    lm = save_tiny_lm(folder / "lm", "llama", make_tokenizer(chat=is_whole))
    model = train_briefly(rows, lm, as_text=True, prompt="Answer")
    model.export(folder / "plain")
    model.export(folder / "gguf", format="gguf")
    items = prepare(rows, lm, as_text=True, prompt="Answer")[1].train
    prompts = [model._model.template.tokenizer.decode(item.example.inputs.ids, markers=True) for item in items]
    assert "history: user: red\nassistant: one\ntwo\n" in prompts[0]
    return folder, [*zip(CHATS, prompts, strict=True), *[(LINES, prompts[1])] * is_whole]


def test_transformers_gets_the_training_prompt(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained[0] / "plain")
    for messages, prompt in trained[1]:
        share_gpt = [{"from": each["role"].replace("user", "human"), "value": each["content"]} for each in messages]
        for spelled in (messages, in_parts(messages), share_gpt):
            assert tokenizer.apply_chat_template(spelled, tokenize=False) == prompt


@pytest.mark.slow
@pytest.mark.skipif(not (PROGRAM or os.environ.get("GRAFTLM_NEEDS_TOOLS")), reason="llama.cpp is missing")
def test_llama_cpp_gets_the_training_prompt(trained):
    with llama_server(trained[0] / "gguf") as client:
        for messages, prompt in trained[1]:
            for spelled in (messages, in_parts(messages)):
                assert client.post("/apply-template", json={"messages": spelled}).json()["prompt"] == prompt


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is missing")
def test_ollama_gets_the_training_prompt(trained):
    with ollama(trained[0] / "gguf") as client:
        for messages, prompt in trained[1]:
            for route, spelled in (("/api/chat", messages), ("/v1/chat/completions", in_parts(messages))):
                body = {"model": "exported", "messages": spelled, "stream": False, "_debug_render_only": True}
                assert client.post(route, json=body).json()["_debug_info"]["rendered_template"] == prompt
