"""What was recognised in a training table. A model stores it, so that new rows are read in the same way."""

from typing import Any

from graftlm.config.base import Settings
from graftlm.config.settings import RECOGNISED


class Recipe(Settings):
    as_is: list[str] = []  # What is not recognised.
    header: list[str] = []  # The names of the columns, if the file had no header.
    separator: str | None = None  # That file's separator.
    sides: dict[str, str] = {}  # For parallel text: the column of each file, by the ending of its name.
    target: str = ""  # The column that a new file without a header may lack.
    more_targets: list[str] = []
    sources: list[str] = []  # The file's columns that were taken apart. They tell a new file's header from its titles.
    layouts: dict[str, dict[str, Any]] = {}  # The options of each layout, in the order in which they apply.
    media: dict[str, str] = {}  # By column: where its files were, relative to the table unless --media said otherwise.


# It takes a table's rows and cells as they are. Only missing files, hidden rows and further headings are looked for.
PLAIN = Recipe(as_is=[name for name in RECOGNISED if name not in ("media", "quotes", "headings")])
