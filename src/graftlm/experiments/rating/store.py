"""Ratings as JSON Lines. Each is on the disk before the next text is shown, and none is ever rewritten."""

import json
import os
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from graftlm.core.console import warn
from graftlm.core.errors import GraftError
from graftlm.experiments.rating.items import Item

RATINGS_VERSION = 1
QUESTIONS = {
    "grammaticality": "Is the text grammatical?",
    "non_redundancy": "Is it free of needless repetition?",
    "consistency": "Is it consistent with itself, and with what was given?",
    "typicality": "Is it typical of what a person would write here?",
}


def read_ratings(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")
    except OSError as error:
        raise GraftError(f"Cannot read {path}: {error.strerror}. Check --ratings.") from None
    ratings = []
    for number, line in enumerate(lines, 1):
        try:
            rating = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            if not line.startswith(b'{"format_version"'[: len(line)]):
                raise GraftError(f"{path}, line {number} is no rating. Give --ratings a file of its own.") from None
            warn(f"{path}, line {number}: this rating was cut short, as by a crash, and is left out.")
            continue
        if rating is None:
            continue
        if isinstance(rating, dict) and isinstance(own := rating.get("format_version"), int) and own > RATINGS_VERSION:
            raise GraftError(f"{path}, line {number} is of a newer format. Upgrade graftlm.")
        if not (isinstance(rating, dict) and rating.keys() >= {"rater", "item", "systems", *QUESTIONS}):
            raise GraftError(f"{path}, line {number} is no rating. Give --ratings a file of its own.")
        ratings.append(rating)
    return ratings


class Store:
    def __init__(self, path: Path, items: Sequence[Item]) -> None:
        self.path, self._lock = path, threading.Lock()
        stored, systems = read_ratings(path) if path.exists() else [], {item.key: item.systems for item in items}
        if other := [own for own in stored if systems.get(own["item"]) != own["systems"]]:
            raise GraftError(
                f"{path} has {len(other)} rating(s) of other texts, inputs or systems than these. "
                "Give the table and flags that it was started with, or a new --ratings file."
            )
        self.rated = {(own["rater"], own["item"]) for own in stored}
        self._append(b"")  # so that a file that cannot be written shows before anyone has rated

    def add(self, rater: str, item: Item, answers: dict[str, bool]) -> None:
        """A second answer, as after the browser's Back, replaces the first when the file is read."""
        rating = {"format_version": RATINGS_VERSION, "rater": rater, "item": item.key, "systems": item.systems}
        rating |= answers | {"text": item.text, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        with self._lock:
            self._append(json.dumps(rating).encode() + b"\n")
            self.rated.add((rater, item.key))

    def _append(self, line: bytes) -> None:
        try:
            with self.path.open("a+b") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise GraftError(f"Cannot write to {self.path}: {error.strerror}. Choose another --ratings.") from None
