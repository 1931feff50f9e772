"""`graftlm demo`: makes up a catalogue of pictures and facts, trains on it, and describes new products."""

import csv
import random
import shlex
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from graftlm import api
from graftlm.cli.output import show
from graftlm.core.errors import OutputError, reworded
from graftlm.core.messages import note

SIDE = 224
COLOURS = {"red": (215, 35, 35), "green": (40, 160, 60), "blue": (35, 80, 215), "yellow": (245, 205, 25)}
SIZES = ("small", "medium", "large")
NAME_STARTS = ["Al", "Bel", "Cor", "Dan", "El", "Fen", "Gal", "Har"]
NAME_STARTS += ["Is", "Lin", "Mar", "Nor", "Os", "Ros", "Tor", "Val"]
NAME_ENDS = ("a", "by", "den", "ia", "ford", "mont", "o", "ra", "ton", "ver", "wick", "is")
INK = (40, 40, 40)

Colour = tuple[int, int, int]


def _mug(pen: ImageDraw.ImageDraw, colour: Colour) -> None:
    pen.ellipse((130, 85, 195, 150), outline=colour, width=13)
    pen.rounded_rectangle((45, 60, 155, 180), 14, colour)
    pen.ellipse((45, 50, 155, 76), (90, 55, 30), colour, 5)


def _lamp(pen: ImageDraw.ImageDraw, colour: Colour) -> None:
    pen.rectangle((107, 110, 117, 185), INK)
    pen.ellipse((75, 178, 149, 196), INK)
    pen.polygon([(80, 30), (144, 30), (180, 120), (44, 120)], colour)


def _umbrella(pen: ImageDraw.ImageDraw, colour: Colour) -> None:
    pen.rectangle((109, 25, 115, 180), INK)
    pen.arc((83, 162, 115, 198), 0, 180, INK, 7)
    pen.pieslice((22, 35, 202, 195), 180, 360, colour)


def _clock(pen: ImageDraw.ImageDraw, colour: Colour) -> None:
    pen.ellipse((32, 32, 192, 192), "white", colour, 26)
    pen.line([(112, 68), (112, 112), (142, 128)], INK, 6)


PRODUCTS = {"mug": _mug, "lamp": _lamp, "umbrella": _umbrella, "clock": _clock}


def _picture(product: str, colour: str, rng: random.Random) -> Image.Image:
    background = (rng.randint(225, 255),) * 3
    image = Image.new("RGB", (SIDE, SIDE), background)
    red, green, blue = (min(255, max(0, value + rng.randint(-18, 18))) for value in COLOURS[colour])
    PRODUCTS[product](ImageDraw.Draw(image), (red, green, blue))
    shift = (rng.randint(-14, 14), rng.randint(-14, 14))
    return image.rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC, translate=shift, fillcolor=background)


def write_catalogue(folder: Path, sizes: dict[str, int]) -> dict[str, list[dict[str, str]]]:
    """Writes a CSV file for each name and row count in `sizes`, with the pictures. No product name is used twice.

    `new.csv` has the products of every table but the first, without their texts.
    """
    rng = random.Random(0)
    names = [start + end for start in NAME_STARTS for end in NAME_ENDS]
    rng.shuffle(names)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[dict[str, str]]] = {}
    for table, count in sizes.items():
        rows = tables[table] = []
        for index in range(count):
            name, size = names.pop(), rng.choice(SIZES)
            price = f"{rng.randint(5, 89)}.{rng.choice((50, 90, 99))}"
            product, colour = list(PRODUCTS)[index % len(PRODUCTS)], rng.choice(list(COLOURS))
            photo = f"pictures/{name.lower()}.png"
            _picture(product, colour, rng).save(folder / photo)
            text = f"{name} is a {size} {colour} {product}, for ${price}."
            rows.append({"photo": photo, "name": name, "size": size, "price": price, "description": text})
    new = [row | {"description": ""} for rows in list(tables.values())[1:] for row in rows]
    for table, rows in {**tables, "new": new}.items():
        with (folder / f"{table}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["photo", "name", "size", "price", "description"])
            writer.writeheader()
            writer.writerows(rows)
    return tables


ROWS = {"train": 176, "test": 8}
# A frozen LM halves the cost of a step, and the colours take about a hundred steps to learn.
SETTINGS: dict[str, Any] = {"lm": "distilbert/distilgpt2", "tune": "frozen", "steps": 160, "source_offset": -2}
SETTINGS |= {"for_facts": False}  # Its texts are right by construction, so training needs no judge.
MARKER = "README.txt"
ABOUT = "`graftlm demo` wrote this folder, and replaces its tables, pictures and model when it runs again.\n"


def run_demo(folder: Path, device: str) -> None:
    marker, fix = folder / MARKER, "Give --out a new or empty folder."
    with reworded(OutputError, f"Cannot write to {folder}", fix, OSError):
        is_ours = marker.is_file() and marker.read_bytes().strip() == ABOUT.encode().strip()
        if folder.exists() and not is_ours and any(folder.iterdir()):
            raise OutputError(f"{folder} holds other files.", fix)
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text(ABOUT, encoding="utf-8")
        rows = write_catalogue(folder, ROWS)["test"]
    note(f"Wrote a catalogue to {folder}. A product's colour and what it is show only in its picture.")
    model = api.train(folder / "train.csv", "description", folder / "model", overwrite=True, device=device, **SETTINGS)
    pairs = list(zip(rows, model.generate(folder / "test.csv"), strict=True))
    show("\nProducts that the model has not seen:")
    for row, result in pairs:
        show(f"\n  inputs:   photo={row['photo']} name={row['name']} size={row['size']} price={row['price']}")
        show(f"  written:  {result.text}")
        if result.text != row["description"]:
            show(f"  expected: {row['description']}")
    right = sum(result.text == row["description"] for row, result in pairs)
    show(f"\n{right} of {len(rows)} are right in every word. Try your own:")
    sheet, trained, workspace = ((folder / name).as_posix() for name in ("new.csv", "model", "workspace"))
    cells = [f"photo={(folder / rows[0]['photo']).as_posix()}", "name=Juniper", "size=large", "price=12.50"]
    show("  " + shlex.join(["graftlm", "generate", trained, *cells]))
    show("\nOr write, correct and approve the texts of new products in your browser:")
    show("  " + shlex.join(["graftlm", "app", sheet, "--model", trained, "--workspace", workspace]))
