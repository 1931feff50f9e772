"""`graftlm demo`: describes a made-up shop's products, from an instruction and a few examples."""

import csv
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any

from graftlm import api
from graftlm.cli.output import show
from graftlm.core.errors import OutputError, reworded
from graftlm.core.messages import note

TARGET, PROMPT = "description", "Write a short, lively description of this product for our shop."
EXAMPLES, SHOWN = 8, 6
MARKER, SIGNATURE = "README.txt", "`graftlm demo` wrote this folder"


def _write_tables(folder: Path) -> list[dict[str, str]]:
    """Returns the products that have no text. Those whose texts are no examples go to `test.csv`, for `evaluate`."""
    rows = list(csv.DictReader(files("graftlm.cli").joinpath("demo.csv").read_text(encoding="utf-8").splitlines()))
    described, new = [row for row in rows if row[TARGET]], [row for row in rows if not row[TARGET]]
    for name, table in {"train": described[:EXAMPLES] + new, "test": described[EXAMPLES:], "new": new}.items():
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in table)])
    return new


def _show_commands(title: str, *commands: list[str]) -> None:
    show("\n  ".join([f"\n{title}", *(shlex.join(["graftlm", *words]) for words in commands)]))


def run_demo(folder: Path, device: str, lm: str | None) -> None:
    marker, fix = folder / MARKER, "Give --out a new or empty folder."
    with reworded(OutputError, f"Cannot write to {folder}", fix, OSError):
        is_ours = marker.is_file() and marker.read_bytes().startswith(SIGNATURE.encode())
        if folder.exists() and not is_ours and any(folder.iterdir()):
            raise OutputError(f"{folder} holds other files.", fix)
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text(f"{SIGNATURE}, and replaces its tables and model when it runs again.\n", encoding="utf-8")
        rows = _write_tables(folder)
    note(
        f"Wrote a made-up shop's table to {folder}. {EXAMPLES} products have a description, and {len(rows)} have none."
    )
    table, new, written = ((folder / f"{name}.csv").as_posix() for name in ("train", "new", "written"))
    trained, workspace = (folder / "model").as_posix(), (folder / "workspace").as_posix()
    settings: dict[str, Any] = {"prompt": PROMPT, "device": device} | ({"lm": lm} if lm else {})
    model = api.train(table, TARGET, trained, overwrite=True, **settings)
    results = model.generate(new, check=True, only_missing=True, out=written, overwrite=True)
    for row, result in zip(rows[:SHOWN], results, strict=False):
        show(f"\n  inputs:   {' | '.join(filter(None, row.values()))}\n  written:  {result.text}")
        show(f"  verdict:  {result.verdict} {result.assessment.summary if result.assessment else ''}".rstrip())
    show(f"\n{sum(result.verdict == 'pass' for result in results)} of {len(rows)} texts pass. {written} has them all.")
    training = ["--prompt", PROMPT, *(["--lm", lm] if lm else []), "--out", trained, "--overwrite"]
    _show_commands(
        "These commands do the same:",
        ["train", table, "--target", TARGET, *training],
        ["generate", trained, "--data", new, "--only-missing", "--check", "--out", written, "--overwrite"],
    )
    _show_commands(
        "Or write, correct and approve the texts in your browser:",
        ["app", new, "--model", trained, "--workspace", workspace],
    )
