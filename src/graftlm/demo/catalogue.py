"""A made-up catalogue. A product's colour and what it is show only in its picture."""

import csv
import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 224
COLOURS = {"red": (215, 35, 35), "green": (40, 160, 60), "blue": (35, 80, 215), "yellow": (245, 205, 25)}
SIZES = {"S": "small", "M": "medium", "L": "large"}
NAME_STARTS = (
    "Al",
    "Bel",
    "Cor",
    "Dan",
    "El",
    "Fen",
    "Gal",
    "Har",
    "Is",
    "Lin",
    "Mar",
    "Nor",
    "Os",
    "Ros",
    "Tor",
    "Val",
)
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


PRODUCTS: dict[str, tuple[Callable[[ImageDraw.ImageDraw, Colour], None], str]] = {
    "mug": (_mug, "keeps your coffee warm"),
    "lamp": (_lamp, "lights up your desk"),
    "umbrella": (_umbrella, "keeps the rain off"),
    "clock": (_clock, "keeps you on time"),
}


def _picture(product: str, colour: str, chance: random.Random) -> Image.Image:
    background = (chance.randint(225, 255),) * 3
    image = Image.new("RGB", (SIDE, SIDE), background)
    red, green, blue = (min(255, max(0, value + chance.randint(-18, 18))) for value in COLOURS[colour])
    PRODUCTS[product][0](ImageDraw.Draw(image), (red, green, blue))
    shift = (chance.randint(-14, 14), chance.randint(-14, 14))
    return image.rotate(chance.uniform(-15, 15), Image.Resampling.BICUBIC, translate=shift, fillcolor=background)


def write_catalogue(folder: Path, sizes: dict[str, int]) -> dict[str, list[dict[str, str]]]:
    """Writes NAME.csv with that many rows for each of `sizes`, and the pictures. No product name is used twice."""
    chance = random.Random(0)
    names = [start + end for start in NAME_STARTS for end in NAME_ENDS]
    chance.shuffle(names)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[dict[str, str]]] = {}
    for table, count in sizes.items():
        rows = tables[table] = []
        for index in range(count):
            name, size, price = (
                names.pop(),
                chance.choice(list(SIZES)),
                f"{chance.randint(5, 89)}.{chance.choice((50, 90, 99))}",
            )
            product, colour = list(PRODUCTS)[index % len(PRODUCTS)], chance.choice(list(COLOURS))
            photo = f"pictures/{name.lower()}.png"
            _picture(product, colour, chance).save(folder / photo)
            text = f"{name} is a {SIZES[size]} {colour} {product} that {PRODUCTS[product][1]}, for ${price}."
            rows.append({"photo": photo, "name": name, "size": size, "price": price, "description": text})
        with (folder / f"{table}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return tables
