"""A range, such as "XS to XL", states a list's items. A judge would look for each of them in vain."""

from collections import defaultdict
from collections.abc import Sequence

import regex

from graftlm.facts.rows import Fact

FEWEST_ITEMS = 3


def in_ranges(text: str, facts: Sequence[Fact]) -> set[Fact]:
    """Returns the items of each list that the text gives as a range from its first item to its last."""
    lists = defaultdict[str, list[Fact]](list)
    for fact in facts:
        lists[fact.field].append(fact)
    return {fact for items in lists.values() if len(items) >= FEWEST_ITEMS and _spans(text, items) for fact in items}


def _spans(text: str, items: Sequence[Fact]) -> bool:
    first, last = (regex.escape(each.value) for each in (items[0], items[-1]))
    return bool(regex.search(rf"(?<!\w){first}(?: to | through | ?\p{{Pd}} ?){last}(?!\w)", text))
