"""A toy table whose texts state its columns, and an entailment model that goes by a few rules."""

import random
from itertools import cycle

from graftlm.facts.words import words
from graftlm.verdict.judges import base

NAMES, FOODS = ("Aromi", "Zizzi", "Cotto", "Strada"), ("Italian", "French", "Indian")
KIDS = {"yes": "Children are welcome.", "no": "Adults only."}
INVENTED = "Parking is free."


def shop_rows(count=60, seed=0):
    rng, rows = random.Random(seed), []
    for number in range(count):
        row = {"name": rng.choice(NAMES), "food": rng.choice(FOODS), "kids": rng.choice(["yes", "no"])}
        row |= {"seats": str(20 + number), "owner": rng.choice(["north", "south"])}
        text = f"{row['name']} serves {row['food']} food at {row['seats']} seats. {KIDS[row['kids']]}"
        rows.append(row | {"text": text})
    return rows


def with_inventions(rows, form):
    """`form` places each row's `text` and an `invention`. That varies, or else it would count as standard wording."""
    inventions = cycle([INVENTED, "Parking is easy."])
    return [row | {"text": form.format(text=row["text"], invention=next(inventions))} for row in rows]


class RuleJudge:
    """A judge that goes by `rule(evidence, claim)`, which returns two probabilities or None."""

    capacity = 2000
    length = staticmethod(len)

    def __init__(self, rule=None):
        self.rule, self.asked = rule or by_words, []

    def __call__(self, pairs):
        self.asked += pairs
        return [(found := self.rule(*pair)) and base.Judgement(*found) for pair in pairs]


def by_words(evidence, claim):
    """A claim is supported if the evidence has its names, foods and numbers, and agrees with it about children."""
    said, claimed = set(words(evidence)), set(words(claim))

    def welcomes(found):
        if found & {"children", "adults", "kids"}:
            return not found & {"adults", "no", "not"}

    if welcomes(claimed) is not None and welcomes(said) != welcomes(claimed):
        return 1e-6, 0.001 if welcomes(said) is None else 0.998
    telling = {"parking", "north", "south", *words(" ".join(NAMES + FOODS)), *filter(str.isdigit, claimed)}
    return 1e-6 if (claimed & telling) - said else 0.999, 0.001
