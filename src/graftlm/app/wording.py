"""Words errors, notes and `inspect`'s findings for someone who has no command line."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graftlm.core.errors import GraftError, Remark
from graftlm.core.messages import Listener, shorten

# What to do on the page, by the code of an error or a remark.
FIXES = {
    "sheet": "To choose a tab, set “Tab” under Reading options.",
    "separator": "If the cells are split wrongly, set “Separator” under Reading options.",
    "encoding": "If the letters are read wrongly, set “Encoding” under Reading options.",
    "header": "If the sheet has no header, set “Column names” under Reading options.",
    "missing_column": "Add the column to the sheet, even if empty, and load it again.",
    "no_inputs": "Add a column that says what each text is about, and load the sheet again.",
    "missing_file": "Correct the name, or load the sheet again with that file.",
    "url": "The app fetches nothing, so load the sheet again with that file.",
    "picture_urls": "(the app does not fetch those)",
    "pictures_not_found": "(load the sheet again with its pictures)",
    "nothing_grounded": "Choose the columns that the texts are about.",
    "out_of_memory": "Close other programs, or use fewer and shorter columns.",
    "needs_training": "Untick that column, or train a model on texts.",
    "no_model": "Give the folder of a trained model.",
    "protected_cell": "Choose “In a new column” instead.",
    "formula_guard": "For the exact text, load the sheet as an xlsx file.",
    "output_encoding": "Load the sheet again with “Encoding” set under Reading options.",
    "invalid_api_key": "The terminal in which the app was started says where the key is.",
    "unknown_host": "Open it by its IP address, or ask whoever started it to allow that name.",
}
SHOWN_BROKEN = 5
_COMMAND = re.compile(r"(?<![^\s(])(--[a-z][a-z-]*(?=[.,;:)]*(\s|$))|`graftlm |GRAFTLM_)")
# A user's text is quoted by `repr`, which `shorten` may have cut, or by the app's own marks.
_QUOTED = re.compile(r"""(?<!\w)(['"])(\\.|(?!\1)[^\\])*(\1(?!\w)|\.\.\.)|“[^”]*”""")
_ASIDE = re.compile(r" \([^()]*\)(?=[.,;:]?(\s|$))")
_CLAUSE = re.compile(r"(?<=[.?]) (?=[A-Z`-])|; |, or ")


def worded(message: str | GraftError, workspace: Path) -> str:
    """Returns the fault with the page's own fix, or else with as much of the library's as needs no command line.

    Files are named without the folders that the workspace keeps them in.
    """
    if isinstance(message, GraftError | Remark) and message.code in FIXES:
        text = f"{_without_commands(message.fault)} {FIXES[message.code]}"
    else:
        text = _without_commands(str(message))
    upload, end = r"(?P<upload>[/\\](sheets|downloads)[/\\][0-9a-f]{16})?", r"((?P<inside>[/\\])|(?![\w-]|\.\w))"
    return re.sub(rf"(?<!\w){re.escape(str(workspace))}{upload}{end}", _name_of_folder, text)


def _name_of_folder(found: re.Match[str]) -> str:
    if found["inside"]:
        return ""
    before = found.string[: found.start()]
    article = "The" if not before or before.endswith(". ") else "the"
    return f"{article} {'upload' if found['upload'] else 'workspace'}"


def _without_commands(text: str) -> str:
    """Leaves out each aside that names a flag, a command or a variable, and ends the text before such a clause.

    What follows that clause goes too, since it may depend on it. The first clause is the finding, and so it stays.
    """
    for aside in reversed(list(_ASIDE.finditer(_masked(text)))):
        if _COMMAND.search(aside[0]):
            text = text[: aside.start()] + text[aside.end() :]
    if _COMMAND.match(masked := _masked(text)):
        return ""
    starts = [found.start() for found in _CLAUSE.finditer(masked)]
    if not (command := starts and _COMMAND.search(masked, starts[0])):
        return text
    kept = text[: max(start for start in starts if start < command.start())]
    return f"{kept}." if text.endswith(".") and not kept.endswith((".", "?")) else kept


def _masked(text: str) -> str:
    """Covers what is quoted, so that none of a user's own words is taken for a flag or for the end of a clause."""
    return _QUOTED.sub(lambda quoted: "x" * len(quoted[0]), text)


class Notes(Listener):
    """Collects the notes and warnings of a piece of work, in the page's words."""

    def __init__(self, workspace: Path) -> None:
        self.folder = workspace
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        if getattr(message, "code", "") != "large_table":  # How the library holds a table is nothing to the page.
            self._add(self.notes, message)

    def warn(self, message: str) -> None:
        self._add(self.warnings, message)

    def _add(self, said: list[str], message: str) -> None:
        if (text := worded(message, self.folder)) and text not in said:
            said.append(text)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def findings(report: dict[str, Any], warnings: Iterable[str], workspace: Path) -> list[dict[str, Any]]:
    """Returns each finding as its `text` and `examples`, and whether it `warns`. Those that warn come first."""
    found = []

    def add(text: str, warns: bool = False, examples: Iterable[str] = ()) -> None:
        found.append({"text": text, "warns": warns, "examples": list(examples)})

    usable, target, rows = report["usable_rows"], report["target"], ("row has", "rows have")
    if not usable:
        add(f"No usable row has a text in “{target}”. Approve some texts first, or set a teacher.", True)
    elif usable < 50:
        add(f"Only {counted(usable, *rows)} a text to learn from. A small model needs a few hundred.", True)
    else:
        add(f"{counted(usable, *rows)} a text to learn from.")
    if blank := report["blank_targets"]:
        add(f"{counted(blank, *rows)} no text yet. The model can write those after training.")
    if broken := len({cell["row"] for cell in report["broken"]}):
        examples = [worded(cell["message"], workspace) for cell in report["broken"][:SHOWN_BROKEN]]
        add(f"{counted(broken, *rows)} a cell that cannot be read, and will be left out of training.", True, examples)
    if repeats := report["duplicates"]["rows"]:
        add(f"{counted(repeats, 'row repeats', 'rows repeat')} an earlier row, which teaches nothing new.")
    if html := report["html_targets"]:
        add(f"{counted(html, 'text holds', 'texts hold')} HTML, which the model will learn to write too.")
    for doubt in filter(None, (worded(doubt, workspace) for doubt in report["doubts"])):
        add(doubt, True)
    for part, what in (("source", "inputs"), ("target", "text")):
        if cut := (report["tokens"] or {}).get(part, {}).get("cut_rows"):
            add(f"In {counted(cut, 'row')}, the model has room only for the start of the {what}.", True)
    if facts := report["facts"]:
        if facts["must_state"]:
            add(f"Your texts mostly state {', '.join(facts['must_state'])}. A text that omits one will be flagged.")
        if (unsupported := facts["unsupported"]) and unsupported["share"] >= 0.01:
            text = f"About {unsupported['share']:.0%} of what your texts say is in no column."
            advice = "A model makes such things up, so expect to correct many texts, or add columns with those facts."
            is_much = unsupported["share"] >= 0.3
            examples = [f"“{shorten(item['sentence'], 160)}”" for item in unsupported["examples"][:3]]
            add(f"{text} {advice}" if is_much else text, is_much, examples)
    if (estimate := report["estimate"]) and estimate["memory_gb"] > estimate["free_memory_gb"]:
        needs = f"{estimate['memory_gb']} GB of memory, and this machine has {estimate['free_memory_gb']} GB free"
        add(f"Training needs about {needs}. Close other programs, or use fewer and shorter columns.", True)
    for warning in warnings:
        add(warning, True)
    return sorted(found, key=lambda finding: not finding["warns"])
