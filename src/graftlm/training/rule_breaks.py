"""The rules that a model will store, and how many of its own training texts break them."""

from collections.abc import Mapping, Sequence
from typing import Any

from graftlm.config.settings import Decoding, TrainSettings
from graftlm.model.columns import Columns
from graftlm.model.spec import Spec
from graftlm.search.constraints.scopes import rules_by_target
from graftlm.tables.examples import Example

CHECKED_TEXTS = 20_000


def stored_rules(settings: TrainSettings, base: Spec | None) -> Decoding:
    """Returns settings that have only rules: those of the model in --from, and the run's on top."""
    earlier = Decoding().with_rules(base.decoding.rules if base else {})
    return earlier.with_rules(Decoding.parse(settings.decoding).rules).with_rules(settings.rules)


def rule_breaks(spec: Spec, columns: Columns, examples: Sequence[Example]) -> dict[str, dict[str, Any]]:
    """For each target with rules: how many texts were checked, how many break a rule, and the first of those."""
    rules = {name: each for name, each in rules_by_target(spec.decoding, spec.fields, spec.punctuated).items() if each}
    found: dict[str, dict[str, Any]] = {name: {"texts": 0, "broken": 0, "first": None} for name in rules}
    for example in examples[:: 1 + len(examples) // CHECKED_TEXTS] if rules else ():
        for record in example.references:
            texts = spec.codec.split(record)
            for name in rules.keys() & texts.keys():
                own = rules[name].for_row(columns.named_cells(example.inputs, rules[name].cells))
                found[name]["texts"] += 1
                if problems := own.broken(texts[name], external=True):
                    found[name]["broken"] += 1
                    found[name]["first"] = found[name]["first"] or f"{example.place}: {problems[0].message}"
    return found


def format_breaks(breaks: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [
        f"{found['broken']} of {found['texts']} texts in {name!r} break the rules"
        + (f", and are learned as they are. The first is {found['first']}" if found["broken"] else ".")
        for name, found in breaks.items()
    ]
