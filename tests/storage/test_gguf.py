"""Export to GGUF. The tests that run llama.cpp itself are skipped where it is not installed."""

import json
import os

import gguf
import pytest
import torch
from briefly import train_briefly
from llama_cpp import PROGRAM, chat, lines_of, llama_server
from llguidance import LLMatcher, LLTokenizer, grammar_from
from media_samples import image_bytes, noise
from servers import encoded
from support import COLOURS, MIXED, MIXED_INPUTS, full_pass, prepare, runtime_of, train
from tiny_lms import CHAT, WORDS, make_tokenizer, save_tiny_lm
from tiny_multimodal import save_tiny_multimodal
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from with_examples import showing

import graftlm
from graftlm.config.settings import Reading
from graftlm.core import extras
from graftlm.storage.llama_cpp import file, vocabulary

installed = pytest.mark.skipif(not (PROGRAM or os.environ.get("GRAFTLM_NEEDS_TOOLS")), reason="llama.cpp is missing")
PLAIN = {"as_text": True, "steps": 1, "summary_rows": 0, "decoding": {"beams": 1, "steer": False, "max_new_tokens": 12}}
ODD = {"note": "It's 12345.60,  Up\n\n£é猫 camelCase!", "size": "small"}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0, 2, 3, 4], "long_factor": [1.0, 2, 3, 4]}
MARKS = dict.fromkeys(("qwen2_5_vl", "qwen3_vl"), ("<|vision_start|>", "<|vision_end|>"))
MARKS["gemma3"] = "<start_of_image>", "<end_of_image>"
WIDE = {"sliding_window": None}


def tokenizer_of(style, chat=False):
    """A style is "pieces", which is like Llama 2's, or one of llama.cpp's ways to split a text."""
    if style == "pieces":
        bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
        described = json.loads(make_tokenizer("pieces").backend_tokenizer.to_str())
        vocab = described["model"]["vocab"]
        vocab |= {name: len(vocab) + at for at, name in enumerate(bytes_)}
        made = Tokenizer.from_str(json.dumps(described))
        made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        made = Tokenizer(models.BPE())
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in vocabulary.SPLITS[style]]
        made.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        made.decoder, special = decoders.ByteLevel(), ["</s>", "<s>", "<|start|>", "<|end|>"]
        options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        made.train_from_iterator([f" {WORDS}", ODD["note"]], trainers.BpeTrainer(show_progress=False, **options))
        if style == "dbrx":
            made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=made, eos_token="</s>", bos_token="<s>", chat_template=CHAT if chat else None
    )


def untrained(lm):
    return graftlm.Generator(runtime_of(prepare(COLOURS, lm, as_text=True)[0]))


def first_logprobs(client, prompt, count=5):
    whole = 'root ::= "a"'  # half of a character would come without its scores
    answer = client.post("/completion", json={"prompt": prompt, "n_predict": 1, "n_probs": count, "grammar": whole})
    answer = answer.json()
    return {top["id"]: top["logprob"] for top in answer["completion_probabilities"][0]["top_logprobs"]}


@pytest.mark.slow
@installed
@pytest.mark.parametrize(
    ("family", "style", "changes", "settings"),
    [
        ("gpt2", "gpt-2", {}, {"prompt": 'Say "{{ x }}" \\n 猫', "tune": "lora"}),
        ("llama", "smollm", {"spare_rows": 3, "tie_word_embeddings": True}, {"bits": 8}),
        ("llama", "dbrx", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}, {"chat": True}),
        ("mistral", "pieces", WIDE, {}),
        ("qwen2", "qwen2", {"use_sliding_window": False, "layer_types": None}, {"chat": True}),
        ("qwen3", "tekken", {}, {}),
        ("smollm3", "gpt-4o", {"num_hidden_layers": 4}, {}),
        ("granite", "gpt-2", {}, {}),
        ("olmo2", "gpt-2", {}, {}),
        ("phi3", "pieces", WIDE | {"rope_parameters": LONG, "original_max_position_embeddings": 200}, {"chat": True}),
        ("gemma2", "pieces", {}, {}),
        ("gemma3_text", "pieces", {}, {}),
        ("lfm2", "gpt-2", {}, {}),
    ],
)
def test_llama_cpp_reads_the_same_tokens_and_gives_the_same_scores(tmp_path, family, style, changes, settings):
    settings = dict(settings)
    bits = settings.pop("bits", 16)
    folder = save_tiny_lm(tmp_path / "lm", family, tokenizer_of(style, settings.get("chat")), **changes)
    model = train(MIXED, folder, input=MIXED_INPUTS, **PLAIN | {"tune": "full", "lr": 5e-3} | settings)
    model.export(tmp_path / "gguf", format="gguf", bits=bits)
    model.export(tmp_path / "plain")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", attn_implementation="eager")
    with llama_server(tmp_path / "gguf") as client:
        for row in [*MIXED, ODD]:
            message = {"role": "user", "content": lines_of(row, model.inputs)}
            text = client.post("/apply-template", json={"messages": [message]}).json()["prompt"]
            ids = client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
            assert ids == model._model.template.source({name: row[name] for name in model.inputs if row[name]})[0]
            expected, found = plain(torch.tensor([ids])).logits[0, -1].log_softmax(-1), first_logprobs(client, ids)
            assert list(found.values()) == pytest.approx(
                expected[list(found)].tolist(), abs=0.03 if bits == 16 else 0.3
            )


@pytest.mark.slow
@installed
@pytest.mark.parametrize(("style", "is_chat"), [("smollm", True), ("gpt-2", False), ("pieces", False)])
def test_llama_cpp_reads_the_same_examples(tmp_path, style, is_chat):
    with showing():
        model = untrained(save_tiny_lm(tmp_path / "lm", "llama", tokenizer_of(style, is_chat)))
    is_warned = "a space after each example" in str(model.export(tmp_path / "gguf", format="gguf")["warnings"])
    with llama_server(tmp_path / "gguf") as client:
        text = client.post("/apply-template", json={"messages": [{"role": "user", "content": "colour: red"}]})
        ids = client.post("/tokenize", json={"content": text.json()["prompt"], "add_special": True}).json()["tokens"]
    assert is_warned == (ids != model._model.template.source({"colour": "red"})[0]) == (style == "pieces")
    assert "the grass" in (tmp_path / "gguf" / "Modelfile").read_text("utf-8")


@installed
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl", "lfm2_vl"])
def test_llama_cpp_sees_what_graftlm_sees(tmp_path, family):
    folder = save_tiny_multimodal(tmp_path / "lm", family, MARKS.get(family, ("<a>", "<b>")), ["\n\n"])
    rows = [{"photo": noise(seed, (32, 32)), "size": "small", "text": "apple"} for seed in range(2)]
    model = train(rows, folder, input=["photo:image", "size:text"], **PLAIN | {"as_text": False})
    assert "some texts will differ" in model.export(tmp_path / "gguf", format="gguf")["warnings"][0]
    graft = model._model
    tower = graft.preprocessor.perception.tower
    # llama.cpp puts a blank line before a picture of SmolVLM's, and none around one of Gemma's.
    blank = graft.template.tokenizer.encode("\n\n")
    tower.ids = {"idefics3": blank + tower.ids, "gemma3": tower.ids[len(blank) : -len(blank)]}.get(family, tower.ids)
    with llama_server(tmp_path / "gguf", "--image-min-tokens", tower.rows * tower.columns) as client:
        for seed in range(2):
            picture = image_bytes(noise(seed, tower.size))
            parts = [{"type": "text", "text": "size: small"}]
            parts += [{"type": "image_url", "image_url": {"url": encoded(picture, "image/png")}}]
            choice, _ = chat(client, parts, max_tokens=1, logprobs=True, top_logprobs=5, grammar='root ::= "a"')
            found = {top["id"]: top["logprob"] for top in choice["logprobs"]["content"][0]["top_logprobs"]}
            row = model._every_row({"photo": picture, "size": "small"}, Reading())
            expected = full_pass(graft, row, [[0]])[0][0]
            assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=0.1)


RECORDS = [
    {"word": "a", "size": 'S "x"', "price": 12.5, "tags": ["red", "sky"], "code": "AB-12", "text": "one\ntwo"},
    {"word": "b", "size": "L", "price": 3, "tags": ["cat"], "code": "C-3", "text": "yes"},
]
KINDS = {"size": "label", "price": "number", "tags": "list", "code": "text", "text": "text"}
RULES = {"pattern": ["code=[A-C]{1,2}-\\d+"], "max_chars": ["text=9"], "ban": ["text=dog"]}


@pytest.fixture(scope="module")
def ruled(lm, tmp_path_factory):
    model = train(RECORDS, lm, target=KINDS, **PLAIN | {"decoding": RULES})
    folder = tmp_path_factory.mktemp("ruled") / "gguf"
    return folder, model.export(folder, format="gguf")["warnings"]


def accepts(folder, text):
    grammar = grammar_from("gbnf", (folder / "grammar.gbnf").read_text("utf-8"))
    matcher, data = LLMatcher(LLTokenizer("byte"), grammar, log_level=0), list(text.encode())
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def test_fields_and_rules_become_a_grammar_and_the_rest_is_named(ruled):
    folder, warnings = ruled
    good = 'size: S "x"\nprice: 12.5\ntags: ["red", "sky"]\ncode: AB-12\ntext: one\ntwo\n\n'
    assert accepts(folder, good)
    for right, wrong in (('S "x"', "M"), ("12.5", "cheap"), ('"sky"]', '"sky"'), ("AB", "ZZ"), ("two", "two three")):
        assert not accepts(folder, good.replace(right, wrong))
    assert "ban for 'text'" in warnings[0] and "whole sentence" in warnings[0] and "'code'" not in warnings[0]
    assert "Ollama takes no grammar" in warnings[1]


@pytest.mark.slow
@installed
def test_llama_cpp_follows_the_grammar(ruled):
    with llama_server(ruled[0]) as client:
        closing = {"logit_bias": [["\n", 5], ['"', 5], ["]", 5]], "temperature": 1, "max_tokens": 200}
        texts = [chat(client, "word: a", seed=seed, **closing)[0] for seed in range(3)]
    assert [accepts(ruled[0], text["message"]["content"]) for text in texts] == [True] * 3


def test_a_schema_goes_along_for_both_engines(lm, tmp_path):
    item = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}, "b": {"$ref": "#/$defs/b"}}}
    schema = item | {"required": ["b"], "$defs": {"b": {"enum": ["x", None]}}}
    model = train(
        [{"word": "a", "text": '{"b": "x"}'}] * 2, lm, input="word", **PLAIN | {"decoding": {"schema": schema}}
    )
    assert "the schema's minimum" in model.export(tmp_path, format="gguf")["warnings"][0]
    assert json.loads((tmp_path / "schema.json").read_text()) == schema
    texts = (' {"a": 2, "b": null}', '{"b": "x"}', '{"a": 2}', '{"b": "y"}')
    assert [accepts(tmp_path, text) for text in texts] == [True, True, False, False]


def test_the_command_writes_either_size_and_a_modelfile(lm, cli, tmp_path):
    train_briefly(COLOURS, lm, out=tmp_path / "model", prompt='Say """{{ x }}', as_text=True, decoding={"beams": 2})
    for bits, kind in ((16, "F16"), (8, "Q8_0")):
        status, _, said = cli(
            "export", tmp_path / "model", "--out", tmp_path / kind, "--format", "gguf", "--bits", bits
        )
        assert (status, "llama-server -m model.gguf" in said, "do not go along" in said) == (0, True, True)
        assert {each.tensor_type.name for each in gguf.GGUFReader(tmp_path / kind / "model.gguf").tensors} == {
            kind,
            "F32",
        }
    modelfile = (tmp_path / "F16" / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\n") and modelfile.count('"""') == 2
    assert r'{{ "Say \x22\x22\x22{{ x }}\x0a" }}{{ $row }}{{ "\x0atext:" }}' in modelfile


def test_what_cannot_be_written_leaves_nothing(lm, tiny_lm, tmp_path, monkeypatch):
    out, model = tmp_path / "new" / "gguf", untrained(lm)
    with pytest.raises(graftlm.GraftError, match=r"cannot write a gpt_neox model.*--format transformers"):
        untrained(tiny_lm("gpt_neox")).export(out, format="gguf")
    for settings, words in (({"bits": 8}, "without --format gguf"), ({"format": "gguf", "bits": 4}, "16 or 8")):
        with pytest.raises(graftlm.GraftError, match=words):
            model.export(out, **settings)

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(file.gguf, "quantize", full)
    with pytest.raises(graftlm.GraftError, match="No space left"):
        model.export(out, format="gguf")
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(graftlm.GraftError, match=r"pip install '.\[gguf\]'"):
        model.export(out, format="gguf")
    assert not out.parent.exists()
