"""What every teacher is asked, and what it answers."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from graftlm.core.chat_api import Conversation

TEMPERATURE = 0.7  # Of every attempt but the first.


class Teacher(Protocol):
    @property
    def identity(self) -> str:
        """It differs between teachers that write differently. It is read even if all answers are cached."""

    def write(
        self, conversations: Sequence[Conversation], max_tokens: int, attempt: int
    ) -> Iterator[tuple[int, str | None]]:
        """Yields each conversation's index and answer as it comes. Attempt 0 is greedy, and later ones sample.

        An answer that is cut short, empty or declined is None. A conversation that got no answer is left out.
        """
