"""Other engines on an exported model. Each gives a function from prompts to texts, tokenising included."""

import json
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Writer = Callable[[list[str], int, int], list[str]]  # prompts, beams, new tokens
NO_HUB_KERNELS = {"use_kernels": False}  # which transformers would download on a GPU


def transformers_writer(folder: Path, device: str, compiled: bool = False) -> Writer:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    lm = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa", **NO_HUB_KERNELS)
    lm.to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    more = {"cache_implementation": "static"} if compiled else {}  # which transformers then compiles on a GPU

    @torch.inference_mode()
    def write(prompts: list[str], beams: int, new: int) -> list[str]:
        batch = tokenizer(prompts, return_tensors="pt").to(device)
        ids = lm.generate(**batch, num_beams=beams, min_new_tokens=new, max_new_tokens=new, do_sample=False, **more)
        return tokenizer.batch_decode(ids[:, -new:])

    return write


class CTranslate2:
    def __init__(self, folder: Path, compute: str) -> None:
        import ctranslate2

        if not (converted := folder.with_name(f"{folder.name}-ct2")).exists():
            ctranslate2.converters.TransformersConverter(str(folder)).convert(str(converted), quantization="float32")
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.engine = ctranslate2.Generator(str(converted), compute_type=compute, intra_threads=torch.get_num_threads())

    def __call__(self, prompts: list[str], beams: int, new: int) -> list[str]:
        tokens = [self.tokenizer.tokenize(prompt) for prompt in prompts]
        results = self.engine.generate_batch(
            tokens, beam_size=beams, min_length=new, max_length=new, include_prompt_in_result=False
        )
        assert all(len(result.sequences_ids[0]) == new for result in results)
        return self.tokenizer.batch_decode([result.sequences_ids[0] for result in results])

    def loss(self, prompts: list[str], texts: list[str]) -> float:
        scores = []
        for prompt, text in zip(prompts, texts, strict=True):
            target = [*self.tokenizer.tokenize(f" {text}"), self.tokenizer.eos_token]
            scores += self.engine.score_batch([self.tokenizer.tokenize(prompt) + target])[0].log_probs[-len(target) :]
        return -sum(scores) / len(scores)


class LlamaCpp:
    """Through its own programs. Its timing leaves out tokenising and the choice of tokens."""

    def __init__(self, folder: Path, programs: Path) -> None:
        self.programs, self.exact, self.rounded = programs, folder.with_suffix(".gguf"), folder.with_suffix(".q8.gguf")
        if not self.rounded.exists():
            write_gguf(folder, self.exact)
            self._run("llama-quantize", self.exact, self.rounded, "Q8_0")

    def _run(self, program: str, *words: Any) -> subprocess.CompletedProcess:
        return subprocess.run([self.programs / program, *map(str, words)], capture_output=True, text=True, check=True)

    def seconds(self, source: int, new: int) -> float:
        work = ["-p", 0, "-n", 0, "-pg", f"{source},{new}", "-r", 3, "-fa", "0,1", "-t", torch.get_num_threads()]
        runs = json.loads(self._run("llama-bench", "-m", self.rounded, *work, "-o", "json").stdout)
        return min(sample for run in runs for sample in run["samples_ns"]) / 1e9

    def perplexities(self, text: Path) -> list[float]:
        """In float32 and in Q8_0, by its own protocol: the second half of each 256 tokens."""
        work = ["-f", text, "-c", 256, "-b", 256, "-t", torch.get_num_threads()]
        runs = [self._run("llama-perplexity", "-m", model, *work) for model in (self.exact, self.rounded)]
        return [float(re.findall(r"PPL = ([\d.]+)", run.stdout + run.stderr)[-1]) for run in runs]


def write_gguf(folder: Path, path: Path) -> None:
    """For GPT-2 and Llama models with a byte-level tokenizer."""
    import gguf

    lm = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config, llama = lm.config, lm.config.model_type == "llama"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_feed_forward_length(config.intermediate_size if llama else 4 * config.hidden_size)
    if llama:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    spelling = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if llama else "gpt-2")
    writer.add_token_list(sorted(spelling["vocab"], key=spelling["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in spelling["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA if llama else gguf.MODEL_ARCH.GPT2, config.num_hidden_layers)
    for name, weight in lm.named_parameters():
        if not llama and ".h." in name and weight.dim() == 2:
            weight = weight.T
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, and transformers two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
