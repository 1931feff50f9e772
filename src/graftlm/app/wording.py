"""Puts the library's messages and `inspect`'s findings into words for someone who has no command line."""

import re
from typing import Any

from graftlm.core.messages import Listener, shorten

_FOLDER = re.compile(r"(?:[A-Za-z]:)?[/\\](?:(?!: |, | /)[^\n'\"])*?sheets[/\\][0-9a-f]{16}(?P<inside>[/\\])?")
_CONTROLS = {"sheet": "Tab", "separator": "Separator", "encoding": "Encoding", "header": "Column names"}
_REPLACEMENTS = {
    r"Correct the path, which is relative to .*--media": "Correct the name, or load the sheet again with that file",
    r"Add --download \(.*?\) to fetch it": "Save the file, and load the sheet again with it",
    r"its pictures are URLs, which need --download or --media": "its pictures are web addresses, which are not fetched",
    r", and --media would name their folder": ". Load the sheet again with its pictures",
    r"To leave one out, give it an empty value\.": "Add the column to the sheet, even if empty, and load it again.",
    r"Add one, or name it with --input\.": "Add a column that says what each text is about, and load the sheet again.",
    r"Give the folder that `graftlm train --out` wrote\.": "Give the folder of a trained model.",
    r"Train with --set ground=false\.": "Choose the columns that the texts are about.",
    r" For the exact text, write an \.xlsx.*": " For the exact text, load the sheet as an xlsx file.",
    r"Clear it, or write the text to a new column\.": "Choose “In a new column” instead.",
    r"--require": "A required phrase",
    r"--ban": "A banned phrase",
    r"--max-chars": "The length limit",
    r"--pattern": "The pattern",
}
_COMMAND = re.compile(r"(?<![\w-])--[a-z]|`graftlm |GRAFTLM_")
SHOWN_BROKEN = 5


def plain_error(message: str) -> str:
    """Names the page's controls in place of flags, and files without the workspace's folders."""
    for pattern, words in _REPLACEMENTS.items():
        message = re.sub(pattern, words, message)
    for flag, label in _CONTROLS.items():
        message = re.sub(rf"pass (?=--{flag}\b)", "set ", message)
        message = re.sub(rf"--{flag}\b( NAME,NAME\.*)?", f"“{label}” under Reading options", message)
    return _FOLDER.sub(lambda found: "" if found["inside"] else "the upload", message)


def plain_note(message: str) -> str:
    """Also leaves out the advice that only the command line could follow."""
    message = re.sub(r" \([^()]*--[a-z][^()]*\)", "", plain_error(message))
    parts = re.split(r"(?<=[.?]) (?=[A-Z`-])|; (?=`|--)", message)
    kept = " ".join(part for part in parts if not _COMMAND.search(part))
    return kept + "." * (message.endswith(".") and kept[-1:].isalnum())


class Notes(Listener):
    """Collects the notes and warnings of a piece of work, in plain words."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        self.notes += [text] if (text := plain_note(message)) and text not in self.notes else []

    def warn(self, message: str) -> None:
        self.warnings += [text] if (text := plain_note(message)) and text not in self.warnings else []


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def findings(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns each finding as its `text` and `examples`, and whether it `warns`. Those that warn come first."""
    found = []

    def add(text: str, warns: bool = False, examples: Any = ()) -> None:
        found.append({"text": text, "warns": warns, "examples": list(examples)})

    usable, target, rows = report["usable_rows"], report["target"], ("row has", "rows have")
    if not usable:
        add(f"No usable row has a text in “{target}”. Choose another column, or write some examples first.", True)
    elif usable < 50:
        add(f"Only {counted(usable, *rows)} a text to learn from. Expect weak texts: a few hundred work well.", True)
    else:
        add(f"{counted(usable, *rows)} a text to learn from.")
    if blank := report["blank_targets"]:
        add(f"{counted(blank, *rows)} no text yet. The model can write those after training.")
    if broken := len({cell["row"] for cell in report["broken"]}):
        examples = [plain_error(cell["message"]) for cell in report["broken"][:SHOWN_BROKEN]]
        add(f"{counted(broken, *rows)} a cell that cannot be read, and will be left out of training.", True, examples)
    if repeats := report["duplicates"]["rows"]:
        add(f"{counted(repeats, 'row repeats', 'rows repeat')} an earlier row, which teaches nothing new.")
    if html := report["html_targets"]:
        add(f"{counted(html, 'text holds', 'texts hold')} HTML, which the model will learn to write too.")
    for doubt in filter(None, map(plain_note, report["doubts"])):
        add(doubt, True)
    for part, what in (("source", "inputs"), ("target", "text")):
        if cut := (report["tokens"] or {}).get(part, {}).get("cut"):
            add(f"In {counted(cut, 'row')}, the model has room only for the start of the {what}.", True)
    if facts := report["facts"]:
        if facts["must_state"]:
            add(f"Your texts mostly state {', '.join(facts['must_state'])}. A text that omits one will be flagged.")
        if (unsupported := facts["unsupported"]) and unsupported["share"] >= 0.01:
            text = f"About {unsupported['share']:.0%} of what your texts say is in no column. "
            text += "A model makes such things up, so expect to correct many texts, or add columns with those facts."
            is_much = unsupported["share"] >= 0.3
            examples = [f"“{shorten(item['sentence'], 160)}”" for item in unsupported["examples"][:3]]
            add(text if is_much else text.partition(". ")[0] + ".", is_much, examples)
    if (estimate := report["estimate"]) and estimate["memory_gb"] > estimate["free_memory_gb"]:
        needs = f"{estimate['memory_gb']} GB of memory, and this machine has {estimate['free_memory_gb']} GB free"
        add(f"Training needs about {needs}. Close other programs, or use fewer and shorter columns.", True)
    return sorted(found, key=lambda finding: not finding["warns"])
