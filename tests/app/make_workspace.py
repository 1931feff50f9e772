"""Writes tests/fixtures/workspace-N for the current format version. Run it once, when that is new."""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from app.apps import opened
from media_samples import image_bytes, noise
from tiny_encoders import save_tiny
from tiny_lms import save_tiny_lm

from graftlm.app.workspace import DATABASE, FORMAT_VERSION

TEXTS = ["a red apple", "the sky", "", "", "", "", ""]


def main():
    os.environ["GRAFTLM_CHECKER"] = os.environ["GRAFTLM_PICTURE_CHECKER"] = "none"
    fixture = Path(__file__).parents[1] / "fixtures" / f"workspace-{FORMAT_VERSION}"
    fixture.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch).resolve()
        lm = str(save_tiny_lm(work / "lm", hidden_size=16, num_hidden_layers=1))
        kinds = {"image": {"model": str(save_tiny("dinov2", work / "dinov2"))}}
        with opened(folder := work / "workspace", lm=lm, kinds=kinds, steps=60, self_contained=True) as app:
            lines = "".join(f"{n % 2}.png;wörd {n};{text}\r\n" for n, text in enumerate(TEXTS))
            pictures = {f"photos/{n}.png": image_bytes(noise(n, (16, 16))) for n in range(2)}
            app.post(app.upload({"sheet.csv": f"photo;word;text\r\n{lines}", **pictures}))
            app.post("train", sheet=1, targets=["text"], inputs=["photo", "word"])
            app.work()
            app.set_rules(ban=["cheap"], max_chars=40)
            for number in (3, 4, 5):
                app.on_row(number, "write")
                app.work()
            app.on_row(5, "candidates")
            app.work()
            app.on_row(3, "approve")
            app.on_row(5, "reject")
            app.correct(5, word="wörd 9")
            app.post("sheets/1/name", name="Words")
            app.work()
            app.edit(4, "a cheap 猫")
            review = app.work()["review"]
            expected = {"rows": app.rows(), "review": {key: review[key] for key in ("counts", "rules", "undo")}}
            expected["download"] = app.download(unapproved=True)[0].decode()
        with closing(sqlite3.connect(folder / DATABASE)) as connection:
            connection.execute("UPDATE jobs SET progress = replace(progress, ?, 'tiny/')", [f"{work}/"])
            connection.commit()
            connection.execute("VACUUM")
        for manifest in folder.glob("models/*/graftlm.json"):
            manifest.write_text(manifest.read_text().replace(f"{work}/", "tiny/"))
        shutil.copytree(folder, fixture / "workspace", ignore=shutil.ignore_patterns("downloads", "*.lock", "*.md"))
    (fixture / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
