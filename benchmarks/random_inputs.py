"""Models with random weights and data of random words, so that speed can be measured without any download."""

import csv
import io
import itertools
import json
import lzma
import random
import string
from pathlib import Path

import torch
import transformers
from corpora import Rows
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPES = {
    "GPT-2": {"model_type": "gpt2"},  # the library's defaults
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "Qwen3-4B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": True,
    },
    "Llama-3.2-3B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
}
DINOV2_SMALL = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "image_size": 518}
TINY = {"hidden_size": 36, "num_hidden_layers": 3, "num_attention_heads": 3}
END, SPACE = "<|endoftext|>", "Ġ"  # as a byte-level tokenizer spells them
WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=2)]


def make_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """Of `size` tokens. As in the real ones, each word of the benchmark's texts and prompts is one of them."""
    # Earlier merges win, so "summary" comes before the "ar" of "article".
    labels = [label[:end] for label in ("summary", "article") for end in range(2, len(label) + 1)]
    first = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = (SPACE + "".join(letters) for letters in itertools.chain.from_iterable(spellings))
    merged = [*itertools.islice(words, size - len(first) - len(labels)), *labels]
    vocabulary = {token: index for index, token in enumerate(first + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(token[:-1], token[-1]) for token in merged]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


def save_lm(name: str, folder: Path, tiny: bool) -> str:
    changes = TINY | {"vocab_size": 1000, "intermediate_size": 64} if tiny else {}
    config = transformers.AutoConfig.for_model(**SHAPES[name] | changes, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    return str(folder)


def save_large_lm(name: str, folder: Path) -> str:
    """In bfloat16, a few weights at a time. They are windows on one pool of random numbers, which is quick to draw."""
    config = transformers.AutoConfig.for_model(**SHAPES[name], bos_token_id=0, eos_token_id=0, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    torch.manual_seed(0)
    pool, weights, files = (0.02 * torch.randn(10_000_019)).bfloat16(), list(model.named_parameters()), {}

    def drawn(like: torch.Tensor) -> torch.Tensor:
        if like.dim() == 1:
            return torch.ones(like.shape, dtype=pool.dtype)
        turned = pool.roll(int(torch.randint(len(pool), ())))
        return turned.repeat(like.numel() // len(pool) + 1)[: like.numel()].view(like.shape)

    for start in range(0, len(weights), 20):
        shard, file = dict(weights[start : start + 20]), f"model-{start:05}.safetensors"
        save_file({key: drawn(like) for key, like in shard.items()}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": 2 * model.num_parameters()}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    return str(folder)


def save_image_encoder(folder: Path, tiny: bool) -> str:
    config = transformers.Dinov2Config(**DINOV2_SMALL | (TINY if tiny else {}))
    transformers.Dinov2Model(config).save_pretrained(folder)
    crop = {"height": 224, "width": 224}
    transformers.BitImageProcessorPil(size={"shortest_edge": 256}, crop_size=crop).save_pretrained(folder)
    return str(folder)


def save_data(data: Path, work: Path) -> Path:
    """The files that `corpora` reads for the speed benchmark. The pictures go where it would unpack them."""
    draws = random.Random(0)

    def text(shortest: int, longest: int) -> str:
        return " " + " ".join(draws.choices(WORDS, k=draws.randint(shortest, longest)))

    def write(name: str, content: str) -> None:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_bytes(lzma.compress(content.encode(), preset=0))

    def as_jsonl(rows: Rows) -> str:
        return "".join(json.dumps(row) + "\n" for row in rows)

    write("cnndm/test.jsonl.xz", as_jsonl([{"article": text(460, 600)} for _ in range(100)]))
    pairs = [(text(15, 45).strip(), text(10, 40).strip()) for _ in range(2000)]
    csv.writer(table := io.StringIO()).writerows([("mr", "ref"), *pairs])
    write("e2e/original/trainset.csv.xz", table.getvalue())
    photos = [{"image": f"{index}.jpg", "captions": [text(8, 16).strip() for _ in range(5)]} for index in range(32)]
    write("captions/train.jsonl.xz", as_jsonl(photos))
    (pictures := work / "captions-files").mkdir()
    for row in photos:
        Image.frombytes("RGB", (320, 240), draws.randbytes(3 * 320 * 240)).save(pictures / row["image"])
    return data
