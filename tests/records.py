"""Toy tables for rules and for several targets."""

from support import overfit

CAT, DOG = "The cat is small. It is a cheap cat.", "The dog is large and high up. It is red."
PROSE = [{"name": "cat", "brand": "Acme", "text": CAT}, {"name": "dog", "brand": "", "text": DOG}] * 8
APPLE = {"colour": "red", "price": 1.5, "tags": ["small", "sweet"], "size": {"w": 7}, "text": "A red apple.\nEat it."}
PLUM = {"colour": "dark blue", "price": 20, "tags": [], "size": {"w": 3, "h": 4}, "text": "A blue plum."}
AIR = {"colour": None, "price": None, "tags": ["large"], "size": None, "text": "Only air."}
FRUIT = [{"key": "one", **APPLE}, {"key": "two", **PLUM}, {"key": "three", **AIR}] * 6
FRUIT_TARGETS = list(APPLE)
SEARCHES = {
    "greedy": {"beams": 1},
    "beams": {"beams": 3},
    "steered": {"beams": 4, "steer": True},
    "sampled": {"temperature": 0.8, "seed": 1},
}


def memorise(rows, lm, **settings):
    """Returns a model that knows a few short rows by heart, in as few steps as that safely takes."""
    return overfit(rows, lm, **{"steps": 60, "lr": 1e-2, "batch_size": 4, "null_share": 0} | settings)
