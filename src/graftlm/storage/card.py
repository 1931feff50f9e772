"""A model folder's README.md, which the Hugging Face Hub shows as its model card. It quotes no row."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from graftlm.core.messages import GraftError, note, warn
from graftlm.data.writers import replace_file

CARD = "README.md"


def write_card(folder: Path, manifest: dict[str, Any]) -> None:
    """Writes the card, unless someone has edited the one that is there."""
    path = folder / CARD
    try:
        if path.exists() and _signed((old := path.read_text("utf-8", "replace")).rpartition("\n<!--")[0]) != old:
            note(f"{path} was edited, so it stays as it is, and may describe the earlier model.")
        else:
            replace_file(path, _signed(_card(manifest)).encode(errors="replace"))
    except (GraftError, OSError) as error:
        warn(f"The model is saved, but its card is not. {error}")


def _signed(text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return f"{text}\n<!-- graftlm rewrites this card with the model, unless it was edited: {digest} -->\n"


def _code(text: str) -> str:
    """Returns `text` as inline code, so that Markdown shows it unchanged."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"


def _card(manifest: dict[str, Any]) -> str:
    spec, record = manifest["model"], manifest["training"]
    local = spec["lm_revision"] is None
    lm = Path(spec["lm"]).name if local else spec["lm"]  # The rest of a local path is private.
    head = {"library_name": "graftlm", "tags": ["graftlm", spec["method"]]} | ({} if local else {"base_model": lm})
    tuning = {"full": "with all of its weights tuned", "lora": "tuned with LoRA", "frozen": "frozen"}[spec["tune"]]
    held = spec["tune"] == "full" or manifest["self_contained"]
    row = {column["name"]: "..." for column in spec["columns"]}
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in head.items()),
        "---",
        "",
        f"# A graftlm model that writes {', '.join(map(_code, spec['frame'].get('fields') or [spec['target']]))}",
        "",
        f"The method is {spec['method']}. The LM is {_code(lm)}, {tuning}. It is {'not ' * (not held)}in this folder.",
        "",
        "## Inputs",
        "",
        *(f"- {_code(col['name'])}: {col['kind']}{', optional' * col['optional']}" for col in spec["columns"]),
        "",
        "## Use",
        "",
        "```python",
        "import graftlm",
        "",
        'model = graftlm.load("FOLDER")  # or its name on the Hub',
        f"print(model.generate({row!r}).{'fields' if spec.get('fields') else 'text'})",
        "```",
        "",
        "## Training",
        "",
        *_training(record),
        f"- graftlm {manifest['graftlm_version']}",
        "",
        "## Limits",
        "",
        "It may leave out facts, invent others, or repeat text from its training rows. The licences of the LM and of "
        "the training data apply to it.",
        "",
    ]
    return "\n".join(lines)


def _training(record: dict[str, Any]) -> list[str]:
    if not record.get("schedule"):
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
