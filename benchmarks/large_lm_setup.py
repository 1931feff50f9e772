"""What the parts of large_lm.py share: an LM in every engine, and the way in which engines take turns."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from corpora import jsonl, reviews, sample
from huggingface_hub import snapshot_download
from peer_llama_cpp import LlamaCpp, computed_once, made_once
from peers import CTranslate2
from speed_decoding import Articles, Subject
from transformers import AutoConfig

WEIGHED = "Q4_K_M with imatrix"


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    llama: LlamaCpp
    lm: str
    forms: Sequence[str]  # Those of graftlm that are measured.
    repeats: int
    peers: dict[str, Any] = field(default_factory=dict)  # It collects what each peer says of itself.

    @property
    def models(self) -> Path:
        return self.work / "models"

    def kept(self, ending: str) -> Path:
        """The place of one of this LM's files that are made only once."""
        return self.work / f"{Path(self.lm).name}.{ending.replace(' ', '-')}"

    @cached_property
    def lm_folder(self) -> Path:
        if (folder := Path(self.lm)).is_dir():
            return folder
        return Path(snapshot_download(self.lm, allow_patterns=["*.json", "merges.txt", "model*.safetensors"]))

    @cached_property
    def articles(self) -> Articles:
        return Articles(self.data, self.lm)

    @cached_property
    def subject(self) -> Subject:
        return Subject(self.data, self.models, self.lm)

    def ctranslate2(self) -> CTranslate2:
        peer = CTranslate2(self.lm_folder, "int8", self.work / Path(self.lm).name)
        self.peers["CTranslate2"] = peer.described
        return peer

    def gguf(self, form: str) -> Path:
        def make(out: Path) -> None:
            if form == "F16":
                return self.llama.convert(self.lm_folder, out)
            flags = ["--imatrix", made_once(self.kept("imatrix.gguf"), self._weigh)] if form == WEIGHED else []
            self.llama.quantize(self.gguf("F16"), form.split()[0], out, *flags)

        return made_once(self.kept(f"{form}.gguf"), make)

    def _weigh(self, out: Path) -> None:
        """The texts are of the kinds that are scored, but from the training files."""
        news, films = sample(jsonl(self.data, "cnndm", "train"), 6), sample(reviews(self.data, "train"), 6)
        texts = [text for one, other in zip(news, films, strict=True) for text in (one["article"], other["text"])]
        self.llama.weigh(self.gguf("F16"), "\n\n".join(self.articles.cut(text, 256) for text in texts), out)

    def tuned(self, form: str, name: str, tune: Callable[[Path], Any]) -> dict[str, Any]:
        """Returns llama.cpp's best flags for the work `name`, with the trials. `tune` finds them on a model."""
        layers = AutoConfig.from_pretrained(self.lm).num_hidden_layers
        path = self.kept(f"{form}.flags-{name}-{self.llama.threads}-threads.json")
        return computed_once(path, lambda: tune(self.llama.trial_copy(self.gguf(form), layers)))


def in_turns(engines: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, Any]:
    """Each engine returns its seconds. They take turns, so that a change in the machine's speed reaches them all."""
    runs: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(repeats):
        for name, run in engines.items():
            time.sleep(0.3)  # The last engine's threads spin for a while.
            # graftlm would take the peers' turns for other programs' load, and start on fewer threads.
            with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(torch.get_num_threads())):
                runs[name].append(run())
            print(f"{name}: {runs[name][-1]:.3f} s", flush=True)
    seconds = {name: median(times) for name, times in runs.items()}
    ours = [name for name in seconds if name.startswith("graftlm")]
    ratios = {name: {peer: seconds[peer] / seconds[name] for peer in seconds if peer not in ours} for name in ours}
    return {"seconds": seconds, "times_as_fast": ratios, "runs": runs}
