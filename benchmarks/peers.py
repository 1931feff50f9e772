"""Other engines on the same LM. Each gives a function from prompts to texts, tokenising included."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Writer = Callable[[list[str], int, int], list[str]]  # prompts, beams, new tokens
NO_HUB_KERNELS = {"use_kernels": False}  # which transformers would download on a GPU


def processor_flags() -> set[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(listed[1].split())


def require_instructions(peer: str, used: Collection[str], usable: Mapping[str, str]) -> None:
    """Refuses a peer that is not at its best. `usable` has each set that it has code for, with Linux's name for it."""
    print(f"{peer} uses {', '.join(used) or 'no vector instructions'}.", flush=True)
    flags = processor_flags()
    if lacking := [name for name, flag in usable.items() if flag in flags and name not in used]:
        sys.exit(f"{peer} does not use {', '.join(lacking)}, which this processor has. Build it for this processor.")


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


def ctranslate2_instructions(log: str) -> dict[str, str]:
    """Returns what its log says of its own code and of the libraries that multiply for it, unless it is refused."""
    found = dict(re.findall(r" - (Selected ISA|\w+ backend): (.*)", log))
    ladder, selected = ["AVX", "AVX2", "AVX512"], found["Selected ISA"]
    used = ladder[: ladder.index(selected) + 1] if selected in ladder else [selected]
    if found["GEMM_S8 backend"].startswith(("MKL", "DNNL")):  # These choose their instructions as they run.
        used += ["VNNI"] * bool({"avx512_vnni", "avx_vnni"} & processor_flags())
    usable = {"AVX": "avx", "AVX2": "avx2", "AVX512": "avx512bw", "VNNI": "avx512_vnni", "NEON": "asimd"}
    require_instructions("CTranslate2", used, usable)
    return found


class CTranslate2:
    def __init__(self, folder: Path, compute: str, stem: Path) -> None:
        """`folder` holds the LM. Its conversion is kept under a name that begins with `stem`."""
        if "avx512bw" in processor_flags():  # Its own code stops at AVX2 unless it is told.
            os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")
        import ctranslate2

        self.folder = stem.with_name(f"{stem.name}-ct2-{compute}")
        if not (self.folder / "model.bin").exists():
            converter = ctranslate2.converters.TransformersConverter(str(folder))
            converter.convert(str(self.folder), quantization=compute, force=True)
        # It describes itself only to the standard error of a process, when that loads its first model.
        words = [sys.executable, "-c", "import sys, ctranslate2; ctranslate2.Generator(sys.argv[1])", self.folder]
        log = subprocess.run(words, env=os.environ | {"CT2_VERBOSE": "1"}, capture_output=True, text=True, check=True)
        self.described = {"version": version("ctranslate2")} | ctranslate2_instructions(log.stderr)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        threads = torch.get_num_threads()
        self.engine = ctranslate2.Generator(str(self.folder), compute_type=compute, intra_threads=threads)

    def __call__(self, prompts: list[str], beams: int, new: int) -> list[str]:
        tokens = [self.tokenizer.tokenize(prompt) for prompt in prompts]
        results = self.engine.generate_batch(
            tokens, beam_size=beams, min_length=new, max_length=new, include_prompt_in_result=False
        )
        assert all(len(result.sequences_ids[0]) == new for result in results)
        return self.tokenizer.batch_decode([result.sequences_ids[0] for result in results])

    def logprobs(self, prompt: list[int], ids: list[int]) -> list[float]:
        [result] = self.engine.score_batch([self.tokenizer.convert_ids_to_tokens(prompt + ids)])
        return result.log_probs[-len(ids) :]
