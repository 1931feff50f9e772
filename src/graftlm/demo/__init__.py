"""`graftlm demo`: trains a real LM on a small catalogue, and shows it products that it has not seen."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graftlm import api
from graftlm.core.console import note
from graftlm.demo.catalogue import write_catalogue
from graftlm.errors import GraftError

ROWS = {"train": 176, "test": 8}
# A frozen LM halves the cost of a step, and the colours take about a hundred steps to learn.
SETTINGS: dict[str, Any] = {"lm": "distilbert/distilgpt2", "tune": "frozen", "steps": 160, "source_offset": -2}
MARKER = "README.txt"
ABOUT = "`graftlm demo` wrote this folder, and replaces its tables, pictures and model when it runs again.\n"


def run_demo(folder: Path) -> Iterator[str]:
    """Yields the lines to show."""
    tables = _write_files(folder)
    note(f"Wrote a catalogue to {folder}. A product's colour and what it is show only in its picture.")
    model = api.train(folder / "train.csv", "description", folder / "model", overwrite=True, **SETTINGS)
    results = model.generate(folder / "test.csv")
    yield "\nProducts that the model has not seen:"
    for row, result in zip(tables["test"], results, strict=True):
        yield f"\n  inputs:   photo={row['photo']} name={row['name']} size={row['size']} price={row['price']}"
        yield f"  written:  {result.text}"
        if result.text != row["description"]:
            yield f"  expected: {row['description']}"
    right = sum(result.text == row["description"] for row, result in zip(tables["test"], results, strict=True))
    yield f"\n{right} of {len(results)} are right in every word. Try your own:"
    cells = [f"photo={(folder / tables['test'][0]['photo']).as_posix()}", "name=Juniper", "size=L", "price=12.50"]
    yield "  " + shlex.join(["graftlm", "generate", (folder / "model").as_posix(), *cells])


def _write_files(folder: Path) -> dict[str, list[dict[str, str]]]:
    marker = folder / MARKER
    try:
        ours = marker.is_file() and marker.read_bytes().strip() == ABOUT.encode().strip()
        if folder.exists() and not ours and any(folder.iterdir()):
            raise GraftError(f"{folder} holds other files. Give --out a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text(ABOUT, encoding="utf-8")
        return write_catalogue(folder, ROWS)
    except OSError as error:
        raise GraftError(f"Cannot write to {folder}: {error.strerror}. Give --out a new or empty folder.") from error
