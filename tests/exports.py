"""Made-up files as people have them, and what training makes of them."""

import json

from media_samples import noise, sound_bytes, tone

from graftlm.tables.examples import has_few_inputs
from graftlm.tables.holdout.duplicates import Sketches
from graftlm.tables.holdout.split import split
from graftlm.training.dataset import read_dataset
from graftlm.training.settings import parse_settings

NAMES = ["Ash", "Bay", "Cove", "Dale", "Elm", "Fen", "Glen", "Holt", "Isle", "Jade", "Knoll", "Lea"]


def dataset(data, target="text", valid=None, **settings):
    return read_dataset(data, valid, parse_settings({"target": target, **settings})[0])


def pairs(data, target="text", **settings):
    """Each example's inputs and texts. No row may be broken."""
    parsed = dataset(data, target, **settings).parsed
    assert parsed.broken == []
    return [(dict(example.inputs), example.references) for example in parsed.examples]


def halves(rows, seed=0):
    """The training and the validation examples."""
    marks = Sketches()
    for start in range(0, len(rows), 17):
        marks.add(rows[start : start + 17])
    held = split(marks, 0.2, has_few_inputs(marks.count, marks.distinct_inputs), seed).held
    return [[row for row, is_held in zip(rows, held, strict=True) if is_held == side] for side in (False, True)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_lines(path, rows):
    return write(path, "".join(f"{json.dumps(row)}\n" for row in rows))


def picture(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise(seed, (8, 8)).save(path)


def sound(path, hertz=440, seconds=0.1):
    write(path, sound_bytes(tone(seconds, hertz)))


def caps(names=NAMES):
    return [{"name": name, "text": f"The {name} cap"} for name in names]


def shopify(folder):
    """The last product has no description."""
    rows, empty = [], dict.fromkeys(["Title", "Body (HTML)", "Status", "Option1 Name", "Image Src"], "")
    for place, name in enumerate(NAMES):
        for side in (0, 1):
            picture(folder / "img" / f"{name}{side}.png", 2 * place + side)
        body = f"<p>The {name} cap.</p>" * (name != NAMES[-1])
        main = {"Title": name, "Body (HTML)": body, "Status": "active", "Option1 Name": "Size"}
        for size, price, more in (("S", 20, main | {"Image Src": f"img/{name}0.png"}), ("L", 20 + place % 2, {})):
            own = {"Option1 Value": size, "Variant SKU": name + size, "Variant Price": f"{price + place}.00"}
            rows.append({"Handle": name.lower(), **empty, **own, **more})
        rows.append(dict.fromkeys(rows[0], "") | {"Handle": name.lower(), "Image Src": f"img/{name}1.png"})
    return rows
