"""Corrects 20 of the app's texts into one house style, and has it write other products before and after."""

import argparse
import csv
import lzma
import re
import time
from pathlib import Path
from typing import Any

from app_driver import running
from corpora import Rows, sample, write_csv

INSTRUCTION = "Describe this product for our shop."
STYLE = re.compile(r"Meet the [^\n]+\.\nFabric: [^\n]+\.\nWeather: [^\n]+\.\nMade to move\.")
PRODUCTS = 20


def in_house_style(cells: dict[str, str]) -> str:
    fabric, weather = (cells[name].replace("; ", ", ").lower() for name in ("material", "climate"))
    return f"Meet the {cells['name']}.\nFabric: {fabric}.\nWeather: {weather}.\nMade to move."


def figures(rows: Rows) -> dict[str, Any]:
    texts = [row["texts"]["description"] for row in rows]
    return {
        "in_style": sum(bool(STYLE.fullmatch(text)) for text in texts),
        "as_corrected": sum(
            text.lower() == in_house_style(row["cells"]).lower() for text, row in zip(texts, rows, strict=True)
        ),
        "passed": sum(row["state"] == "pass" for row in rows),
        "texts": texts,
    }


def products(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    """The shop's own texts and its pictures are left out. A round of learning follows, unless it is turned off."""
    with lzma.open(args.data / "products" / "export.csv.xz", "rt", encoding="utf-8", newline="") as file:
        whole = [row for row in csv.DictReader(file) if row["product_type"] == "configurable"]
    rows = sample([{name: row[name] for name in ("name", "categories", "additional_attributes")} for row in whole], 100)
    held, corrected = rows[:PRODUCTS] if args.split == "test" else rows[20:40], rows[40:60]
    record: dict[str, Any] = {"split": args.split, "products": len(held), "corrections": len(corrected)}
    with running(work / "workspace") as app:
        first = app.load(write_csv([*corrected, *rows[60:]], work / "first.csv"))
        app.post("instruct", sheet=first, targets=["description"], prompt=INSTRUCTION)
        app.until(lambda state: state["model"])
        later = app.load(write_csv(held, work / "later.csv"))
        record["before"] = figures(app.write())
        app.post(f"sheets/{first}/use")
        for row in app.rows()[:PRODUCTS]:
            app.post(f"rows/{row['id']}/write", revision=row["revision"])
        app.until(lambda state: not state["review"]["counts"]["waiting"])
        for row in app.rows()[:PRODUCTS]:
            texts = {"description": in_house_style(row["cells"])}
            app.post(f"rows/{row['id']}/edit", revision=row["revision"], texts=texts, approve=True)
        app.post(f"sheets/{later}/use")
        record["after_corrections"] = figures(app.write())
        if not args.no_round:
            app.post(f"sheets/{first}/use")
            start = time.monotonic()
            app.post(f"{app.ready()}/learn")
            new = app.until(lambda state: state["comparisons"])["comparisons"][0]["new"]
            record["seconds_to_learn"] = round(time.monotonic() - start)
            state = app.until(lambda state: "outcome" in state["models"][-1]["about"])
            record["reported"] = state["models"][-1]["about"]["outcome"]
            app.post(f"models/{new}/choose", keeps_new=True)
            app.post(f"sheets/{later}/use")
            record["after_a_round"] = figures(app.write())
    return record
