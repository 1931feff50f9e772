"""What steers a search: a reader for each text among the targets."""

from collections.abc import Mapping, Sequence

from graftlm.core.records import Codec
from graftlm.facts.lexicon import Reader
from graftlm.facts.words import words


class FieldReader:
    """Reads the text of all the fields for one row."""

    def __init__(self, readers: Mapping[str, Reader], codec: Codec) -> None:
        self.readers, self.codec = readers, codec
        self.required = [fact for reader in readers.values() for fact in reader.required]
        self._counts: dict[tuple[str, str], float] = {}

    def faults(self, text: str, endings: Sequence[str]) -> list[tuple[float, float]]:
        """A fact that a finished field lacks can no longer be stated, and so counts as wrong."""
        values, growing = self.codec.split_growing(text)
        later = sum(len(reader.required) for name, reader in self.readers.items() if name not in values)
        past = sum(
            self._count(name, value) for name, value in values.items() if name in self.readers and name != growing
        )
        if growing is None or growing not in self.readers:
            return [(later, past)] * len(endings)
        return [
            (later + missing, past + wrong) for missing, wrong in self.readers[growing].faults(values[growing], endings)
        ]

    def _count(self, name: str, value: str) -> float:
        if (name, value) not in self._counts:
            self._counts[name, value] = sum(self.readers[name].count(words(value)))
        return self._counts[name, value]
