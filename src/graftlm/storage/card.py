"""A model folder's README.md, which the Hugging Face Hub shows as its model card. It quotes no row."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from graftlm.core.errors import GraftError
from graftlm.core.messages import note, warn
from graftlm.storage.folder import CARD
from graftlm.tables.io.writers import replace_file

LIMITS = (
    "It may leave out facts, invent others, or repeat text from its training rows. The licences of the LM and of the "
    "training data apply to it."
)


def write_card(folder: Path, manifest: dict[str, Any], name: str = "FOLDER") -> None:
    """Writes the card, unless someone has edited the one that is there. Its example loads the model by `name`."""
    path = folder / CARD
    try:
        if is_edited(path):
            note(f"{path} was edited, so it stays as it is, and may describe the earlier model.")
        else:
            replace_file(path, _signed(_card(manifest, name)).encode(errors="replace"))
    except (GraftError, OSError) as error:
        warn(f"The model is saved, but its card is not. {error}")


def is_edited(path: Path) -> bool:
    return path.exists() and _signed((old := path.read_text("utf-8", "replace")).rpartition("\n<!--")[0]) != old


def _signed(text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return f"{text}\n<!-- graftlm rewrites this card with the model, unless it was edited: {digest} -->\n"


def _code(text: str) -> str:
    """Returns `text` as inline code, so that Markdown shows it unchanged."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text else ""
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"


def _card(manifest: dict[str, Any], name: str) -> str:
    spec, record = manifest["model"], manifest["training"]
    local = spec["lm_revision"] is None
    lm = Path(spec["lm"]).name if local else spec["lm"]  # The rest of a local path is private.
    head = {"library_name": "graftlm", "tags": ["graftlm", spec["method"]]} | ({} if local else {"base_model": lm})
    tunings = {"full": "with all of its weights tuned", "lora": "tuned with LoRA", "none": "not tuned"}
    tuning = tunings.get(spec["tune"], "frozen")
    held = "in" if spec["tune"] == "full" or manifest["self_contained"] else "not in"
    targets = ", ".join(_code(field["name"]) for field in spec["fields"])
    inputs = [(_code(each["name"]), each["kind"], ", optional" if each["optional"] else "") for each in spec["columns"]]
    count = len(spec["frame"].get("examples", ()))
    blocks = [
        ["---", *(f"{key}: {json.dumps(value)}" for key, value in head.items()), "---"],
        [f"# A graftlm model that writes {targets}"],
        [f"The method is {spec['method']}. The LM is {_code(lm)}, {tuning}. It is {held} this folder."],
        [f"It holds {count} whole row(s) of the training table, which the LM is shown as examples."] if count else [],
        ["## Inputs", "", *(f"- {column}: {kind}{optional}" for column, kind, optional in inputs)],
        ["## Use", "", *_example(spec, name)],
        _scores(record["scores"]) if "scores" in record else [],
        ["## Training", "", *_training(record), f"- graftlm {manifest['graftlm_version']}"],
        ["## Limits", "", LIMITS],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _example(spec: dict[str, Any], name: str) -> list[str]:
    """Returns code that runs as it is, unless a column takes a video or is of a user's own kind."""
    cells = [f"    {column['name']!r}: {_cell(column['kind'], column['stats'])}" for column in spec["columns"]]
    has_image = any(column["kind"] == "image" for column in spec["columns"])
    imports = "import graftlm\nfrom PIL import Image" if has_image else "import graftlm"
    loading = f"model = graftlm.load({json.dumps(name)}){'  # or its name on the Hub' if name == 'FOLDER' else ''}"
    printing = "result = model.generate(row)\nprint(result.fields or result.text)"
    return ["```python", imports, "", loading, "row = {", *cells, "}", printing, "```"]


def _cell(kind: str, stats: dict[str, Any]) -> str:
    """A label is one of the column's. Every other value is made up."""
    cells = {
        "label": f"{next(iter(stats.get('values') or ['']))!r}," if kind == "label" else "",
        "number": f"{float(format(stats.get('centre', 1), '.2g')):.12g}," if kind == "number" else "",
        "text": "'Your text',",
        "date": "'2024-03-05',",
        "vector": f"[0.5] * {stats.get('width')},",
        "series": f"[[0.5] * {stats.get('channels')}] * 8,",
        "image": "Image.new('RGB', (224, 224), 'red'),  # or a file's path",
        "audio": "{'array': [0.1, -0.1] * 8000, 'sampling_rate': 16000},  # or a file's path",
        "video": "'video.mp4',  # your file",
    }
    return cells.get(kind, "...,")


def _scores(scores: dict[str, Any]) -> list[str]:
    lines = ["## Scores", "", f"On {scores['examples']:,} {scores['data']} examples, with the stored decoding:", ""]
    lines += ["| Metric | Score | 95% interval |", "|---|---|---|"]
    for metric, value in scores["metrics"].items():
        interval = " to ".join(f"{bound:.2f}" for bound in scores["intervals"].get(metric) or ())
        lines.append("| {} | {:.2f} | {} |".format(_code(metric).replace("|", "\\|"), value, interval))
    return lines


def _training(record: dict[str, Any]) -> list[str]:
    if not record.get("schedule", {}).get("steps"):
        return []
    lines = [f"- {record['train_rows']:,} training rows and {record['valid_rows']:,} validation rows"]
    for stage in (stage for stage in record.get("stages", ()) if stage.get("history")):
        losses = [entry["valid_loss"] for entry in stage["history"] if entry.get("valid_loss") is not None]
        lines.append(
            f"- {stage['history'][-1]['step']:,} updates of {record['schedule']['batch_size']} rows"
            + (f" for {_code(stage['train'])}" if stage.get("train") else "")
            + (f", to a validation loss of {min(losses):.3f} nats per token" if losses else "")
        )
    return lines
