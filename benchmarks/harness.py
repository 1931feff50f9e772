"""What every task is given: folders, the split to score, and a way to train."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corpora import Rows, sample
from provenance import provenance
from sacrebleu import corpus_bleu

import graftlm

DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"
RESULTS = Path(__file__).parent / "results"
SMALL = {"width": 128, "heads": 4, "layers": 2, "new_lr": 2e-3, "batch_size": 16}  # a model from scratch


@dataclass(frozen=True)
class Run:
    data: Path
    work: Path
    split: str
    limit: int | None  # of the examples that are scored
    settings: dict[str, Any]  # over the task's own
    models: list[Path] = field(default_factory=list)  # the folders of those that the task has asked for

    def train(self, name: str, data: Any, target: Sequence[str], **settings: Any) -> graftlm.Generator:
        """A model that the work folder already holds under the same settings is used again."""
        folder = self.work / "-".join([name, *(f"{key}={value}" for key, value in self.settings.items())])
        if not (folder / "graftlm.json").exists():
            graftlm.train(data, target, folder, **(settings | self.settings))
        self.models.append(folder)
        return graftlm.load(folder)

    def scored(self, rows: Rows) -> Rows:
        return sample(rows, self.limit) if self.limit else rows


def write_record(record: dict[str, Any], path: Path, models: Sequence[Path] = ()) -> None:
    """Stores a result with what it was measured on. `models` are the folders of those that it trained or ran."""
    text = json.dumps(record | {"provenance": provenance(models)}, indent=1, ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")
    print(text)


def bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Straight from sacreBLEU, lower-cased, so that peers and graftlm are judged by the same outside scorer."""
    streams = [[texts[i] if i < len(texts) else None for texts in references] for i in range(max(map(len, references)))]
    return corpus_bleu(texts, streams, lowercase=True, force=True).score


def texts_of(model: graftlm.Generator, rows: Any, **settings: Any) -> list[str]:
    return [result.text for result in model.generate(rows, **settings)]
