"""llama.cpp, built for this processor in the source package of llama-cpp-python, with its best settings.

Its timings leave out tokenising, and all but the server's also leave out the choice of tokens.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

import httpx
import torch
from peers import require_instructions

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from llama_process import started

Flags = dict[str, Any]

# These are the instruction sets that it has code for, each with Linux's name for it.
USABLE = {name.upper(): name for name in ("ssse3", "avx", "avx2", "f16c", "fma", "bmi2", "avx_vnni", "amx_int8", "sve")}
USABLE |= {"AVX512": "avx512f", "AVX512_VBMI": "avx512vbmi", "AVX512_VNNI": "avx512_vnni", "AVX512_BF16": "avx512_bf16"}
USABLE |= {"NEON": "asimd", "DOTPROD": "asimddp", "MATMUL_INT8": "i8mm"}
TRIAL_LAYERS, LARGE_BYTES = 2, 5e8


def llama_cpp_instructions(system_info: str) -> list[str]:
    """Returns the features that it says it was built with, unless it is refused."""
    used = re.findall(r"(\w+) = 1\b", system_info)
    require_instructions("llama.cpp", used, USABLE)
    return used


def best_flags(choices: Mapping[str, Sequence[Any]], seconds: Callable[[Flags], float]) -> dict[str, Any]:
    """Starts from each flag's first value, and tries the others one at a time. Returns the best, and all trials."""
    best, trials = {flag: values[0] for flag, values in choices.items()}, {}

    def tried(flags: Flags) -> float:
        if (key := " ".join(words_of(flags))) not in trials:
            trials[key] = seconds(flags)
            print(f"  {key}: {trials[key]:.2f} s", flush=True)
        return trials[key]

    for flag, values in choices.items():
        best = min((best | {flag: value} for value in values), key=tried)
    return {"flags": best, "trials": trials}


def words_of(flags: Flags) -> list[str]:
    """A key that is no flag only names a choice among whole flags."""
    return [str(word) for flag, value in flags.items() for word in ([flag, value] if flag[0] == "-" else [value])]


def made_once(path: Path, make: Callable[[Path], Any]) -> Path:
    """An interrupted run leaves no file under the name."""
    if not path.exists():
        print(f"Making {path.name}.", flush=True)
        make(partial := path.with_name(f"partial-{path.name}"))
        partial.replace(path)
    return path


def computed_once(path: Path, compute: Callable[[], Any]) -> Any:
    made_once(path, lambda file: file.write_text(json.dumps(compute()), encoding="utf-8"))
    return json.loads(path.read_text(encoding="utf-8"))


class LlamaCpp:
    def __init__(self, package: Path) -> None:
        self.source = package.absolute() / "vendor" / "llama.cpp"
        self.programs, self.threads = self.source / "build" / "bin", torch.get_num_threads()
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self.programs)  # The bindings then load the programs' own library.
        sys.path.insert(0, str(package))
        import llama_cpp

        self.bindings = llama_cpp
        instructions = llama_cpp_instructions(llama_cpp.llama_print_system_info().decode())
        self.described = {"llama-cpp-python": llama_cpp.__version__, "system_info": instructions}

    def run(self, program: str, *words: Any) -> str:
        return _output(self.programs / program, *words)

    def convert(self, lm: Path, out: Path) -> None:
        _output(sys.executable, self.source / "convert_hf_to_gguf.py", lm, "--outtype", "f16", "--outfile", out)

    def weigh(self, model: Path, text: str, out: Path) -> None:
        """Writes an importance matrix."""
        words = ["-p", text, "-c", 512, "-b", 512, "--chunks", 4, "--no-ppl", "-t", self.threads]
        self.run("llama-imatrix", "-m", model, *words, "-o", out)

    def quantize(self, model: Path, form: str, out: Path, *flags: Any) -> None:
        self.run("llama-quantize", *flags, model, out, form, self.threads)

    def trial_copy(self, model: Path, layers: int) -> Path:
        """A large model's first layers, on which whole workloads are short enough to try settings on."""
        if model.stat().st_size < LARGE_BYTES:
            return model
        pruned = ["--prune-layers", ",".join(map(str, range(TRIAL_LAYERS, layers)))]
        return made_once(model.with_suffix(".trial.gguf"), lambda out: self.quantize(model, "COPY", out, *pruned))

    def bench_command(self, model: Path, work: Flags) -> list[Any]:
        return [self.programs / "llama-bench", "-m", model, *words_of({"-p": 0, "-n": 0, "-t": self.threads} | work)]

    def seconds(self, model: Path, work: Flags, repeats: int = 1) -> float:
        """The fastest of some runs of llama-bench."""
        [run] = json.loads(_output(*self.bench_command(model, work | {"-r": repeats, "-o": "json"})))
        return min(run["samples_ns"]) / 1e9

    def tune_bench(self, model: Path, work: Flags) -> dict[str, Any]:
        choices = {"--repack": [1, 0], "-fa": ["on", "off"], "-lm": ["mmap", "none"]}
        choices |= {"-ub": [512, 256, 128]} if "-p" in work else {"-t": [self.threads, max(1, self.threads // 2)]}
        return best_flags(choices, lambda flags: self.seconds(model, work | flags, 2))

    def tune_server(self, model: Path, shared: list[int], rows: list[list[int]], new: int) -> dict[str, Any]:
        choices: dict[str, list[Any]] = {"weights": ["--no-repack", "--repack"], "-fa": ["on", "off"]}
        choices |= {"-np": [len(rows), len(rows) // 4], "-ub": [512, 256]}
        choices["cache"] = ["--no-kv-unified", "--kv-unified"]  # It is last, since with -fa off it takes many minutes.
        return best_flags(choices, lambda flags: self.serve(model, flags, shared, rows, new)["seconds"])

    def serve(self, model: Path, flags: Flags, shared: list[int], rows: list[list[int]], new: int) -> dict[str, float]:
        """Times a new server from its start until it has written greedily for all the rows."""
        slots, longest = flags["-np"], len(shared) + max(map(len, rows)) + new + 1
        greedy = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "cache_prompt": True}
        start = time.perf_counter()
        with (
            tempfile.TemporaryDirectory(dir=model.parent) as saved,
            self._server(model, flags | {"-c": slots * longest, "--slot-save-path": saved}) as client,
        ):
            loaded = time.perf_counter()
            # A slot reuses only its own cache. So one reads the shared tokens, and the others get a copy.
            client.post(
                "/completion", json=greedy | {"prompt": shared, "n_predict": 1, "id_slot": 0}
            ).raise_for_status()
            for slot in range(slots):
                action = {"action": "restore" if slot else "save"}
                client.post(f"/slots/{slot}", params=action, json={"filename": "shared"}).raise_for_status()
            body = greedy | {"prompt": [shared + row for row in rows], "n_predict": new}
            timings = [answer["timings"] for answer in client.post("/completion", json=body).raise_for_status().json()]
            seconds = time.perf_counter() - start
        assert [each["predicted_n"] for each in timings] == [new] * len(rows)
        assert min(each["cache_n"] for each in timings) >= len(shared), "it read the shared tokens again"
        read = len(shared) + sum(each["prompt_n"] for each in timings)
        return {"seconds": seconds, "loading_seconds": loaded - start, "tokens_read": read}

    def _server(self, model: Path, flags: Flags) -> AbstractContextManager[httpx.Client]:
        # The slots keep the prompt themselves. A cache beside them would only copy it back and forth.
        flags = flags | {"-t": self.threads, "--cache-ram": 0, "-fit": "off"}
        words = [self.programs / "llama-server", "-m", model, "--offline", *words_of(flags)]
        return started(words, model.with_name("llama-server.log"))

    def distributions(self, model: Path, texts: Sequence[Mapping[str, Any]]) -> Iterator[torch.Tensor]:
        """Yields each text's log-probabilities, [T, V]. llama-perplexity would read twice as much as it scores."""
        threads = {"n_threads": self.threads, "n_threads_batch": self.threads}
        with closing(self.bindings.Llama(str(model), logits_all=True, verbose=False, **threads)) as engine:
            for text in texts:
                engine.reset()
                engine.eval(read := (text["prompt"] + text["ids"])[:-1])
                yield torch.from_numpy(engine.scores[len(text["prompt"]) - 1 : len(read)]).log_softmax(-1)

    def logprobs(self, model: Path, texts: Sequence[Mapping[str, Any]]) -> list[list[float]]:
        pairs = zip(self.distributions(model, texts), texts, strict=True)
        return [found[range(len(found)), text["ids"]].tolist() for found, text in pairs]


def _output(*words: Any) -> str:
    run = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace")
    assert not run.returncode, run.stderr[-2000:]
    return run.stdout
