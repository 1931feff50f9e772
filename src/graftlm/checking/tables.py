"""Opens a table of texts from elsewhere, and says what its columns are. It does not import torch."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import regex

from graftlm.config.settings import TrainSettings
from graftlm.core.cells import is_empty
from graftlm.core.errors import SettingError
from graftlm.facts.words import name_in_words, states, words
from graftlm.model.new_rows import check_columns
from graftlm.model.spec import Spec
from graftlm.tables.schema.inputs import find_roles, wanted_columns
from graftlm.tables.shaping import open_table
from graftlm.tables.table import Table, match_column
from graftlm.tables.values.marks import holds_marks

GENERATED = r"(_generated)?(_\d+)?"  # `generate --out` adds these to the target's name.
_ANSWERS = {"answer", "response", "reply", "output", "prediction", "completion", "generation"}
_ANSWERS |= {"candidate", "hypothesis"}
_TEXTS = _ANSWERS | {"text", "summary", "caption", "translation", "description"}
_GOLD = {"gold", "golden", "ground", "truth", "groundtruth", "gt", "expected", "ideal", "correct", "true"}
_WRITERS = {"reference", "ref", "target", "human", "baseline", "generated", "predicted", "pred", "chosen", "rejected"}
_WRITERS |= {"seed", "llm", "ai", "gpt", "chatgpt", "claude", "gemini", "llama", "mistral", "qwen"}
_VARIANTS = {"model", "system", "other", "new", "old", "alt", "draft", "final", "best", "standard"}


def open_texts(data: Any, spec: Spec | None, settings: TrainSettings, *labels: str) -> Table:
    """`settings.target` is the column with the texts, and `spec` that of the model which checks them, if any."""
    # Any column may support a text, even one that is constant or holds the text.
    reading = settings.replace(as_is=[*settings.as_is, "columns"])
    wanted = wanted_columns(settings.replace(ignore=[*settings.ignore, *labels]), trains=False)
    table = open_table(data, reading, [*settings.targets, *labels], spec.recipe if spec else wanted, split="test")
    found, output = list(map(table.find, labels)), target_column(table, settings)
    if output in found:
        raise SettingError(
            f"{output!r} cannot hold both the texts and the labels.", "Put the labels in another column."
        )
    if spec:
        _check_for_model(table, output, spec, settings, found)
    else:
        find_roles(table, settings)
    return table


def open_outputs(data: Any, output: str, settings: TrainSettings) -> Table:
    """Opens a table with the references `settings.target`, and the texts that are scored against them."""
    wanted = wanted_columns(settings, trains=False)
    how = replace(wanted, others=[*wanted.others, output])
    table = open_table(data, settings, [wanted.target, output], how, split="test")
    if (target := target_column(table, settings)) == table.find(output):
        raise SettingError(f"{target!r} is both the references and the outputs.", "Name two columns.")
    if settings.input:
        find_roles(table, settings)
    return table


def target_column(table: Table, settings: TrainSettings) -> str:
    return table.find(settings.targets[0] if len(settings.targets) == 1 else "")


def target_of(spec: Spec, output: str) -> str:
    """Returns the model's target that `output` is named after, or else the first that is a text."""
    names, texts = [f.name for f in spec.fields], [f.name for f in spec.fields if f.kind == "text"]
    name = match_column(output, names) or match_column(regex.sub(rf"{GENERATED}\Z", "", output), names)
    if (name := name or next(iter(texts), "")) not in texts:
        raise SettingError(f"check is for texts, and {output!r} is no text of the model.", "Use `graftlm evaluate`.")
    return name


def _check_for_model(table: Table, output: str, spec: Spec, settings: TrainSettings, labels: Sequence[str]) -> None:
    target_of(spec, output)
    if settings.input or settings.ignore:
        raise SettingError("With a model, the inputs are the model's.", "Drop --input and --ignore, or --model.")
    inputs = [column.name for column in spec.columns]
    if match_column(output, inputs):
        raise SettingError(f"{output!r} is an input of the model.", "Give --output the column with the texts.")
    if taken := next((name for name in labels if match_column(name, [*inputs, *spec.constants])), None):
        raise SettingError(f"{taken!r} is an input of the model.", "Put the labels in a column of their own.")
    check_columns(table, spec.columns, [*spec.other_columns, output, *labels, *no_evidence(table, output)])


def no_evidence(table: Table, output: str) -> dict[str, str]:
    """Returns the columns that repeat or judge the texts, and so cannot support them, each with the reason."""
    target = regex.escape(regex.sub(rf"{GENERATED}\Z", "", output))
    stems = [f"{target}{GENERATED}_"] + [
        regex.escape(found[1])
        for name in table.columns
        if (found := regex.fullmatch(r"(.*)verdict(_\d+)?", name))
        and all(is_empty(cell) or str(cell) in ("pass", "review") for cell in table.cells(name))
    ]
    earlier = rf"({'|'.join(stems)})(verdict|problems|score|unsupported|pass_means)(_\d+)?"
    reasons = {}
    for name in (name for name in table.columns if name != output):
        if regex.fullmatch(earlier, name):
            reasons[name] = "an earlier verdict"
        elif regex.fullmatch(target + GENERATED, name) or _is_version(table, name, output):
            reasons[name] = "another version of the text"
        elif holds_marks(table, name) and not _is_mentioned(table, name, output):
            reasons[name] = "an opinion of the text"
    return reasons


def _is_version(table: Table, name: str, output: str) -> bool:
    """A `reference` may also be a product's code or the source itself, and `output` a power, so lengths count too."""
    said, own = _name_words(name), _name_words(output)
    core, own_core = (some - _GOLD - _WRITERS - _VARIANTS for some in (said, own))
    if said & _GOLD and core <= _TEXTS | own_core and (core or said & {"truth", "groundtruth"}):
        return True
    is_answer = bool(own_core) and own_core <= _ANSWERS
    is_named = (
        (core <= _TEXTS | own_core and bool(said & (_GOLD | _WRITERS)))
        or (bool(core) and core == own_core)
        or (bool(core) and core <= _ANSWERS and (is_answer or "answer" not in core))
    )
    if not is_named:
        return False
    length, own_length = (_usual_words(table, column) for column in (name, output))
    return length <= 3 * own_length + 10 and (length >= min(4, own_length) or is_answer)


def _name_words(name: str) -> set[str]:
    """Leaves out what only numbers a column, as in `summary_b` or `answer_v2`."""
    return {word.removesuffix("s") for word in regex.findall(r"\p{L}{2,}", name_in_words(name))}


def _usual_words(table: Table, column: str) -> float:
    cells = (cell[0] if isinstance(cell, list) else cell for cell in table.cells(column) if not is_empty(cell))
    return median([len(words(str(cell)[:5000])) for cell, _ in zip(cells, range(200), strict=False)] or [0])


def _is_mentioned(table: Table, name: str, output: str) -> bool:
    """Texts about loans say "approved", and the column of that name is then a fact."""
    texts = [str(cell) for cell in table.cells(output)[:200] if not is_empty(cell)]
    return 2 * sum(states(text, name_in_words(name).rpartition(" ")[2]) for text in texts) >= len(texts)
