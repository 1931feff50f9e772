"""A teacher's answers on the disk, so that a resumed or repeated run asks for nothing twice."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from graftlm.core.cells import digest_of
from graftlm.core.chat_api import Conversation
from graftlm.core.paths import cache_folder
from graftlm.media.cache import read_entry, write_entry
from graftlm.teacher.base import Teacher

SECTION = "teacher"


@dataclass
class CachedTeacher:
    """`announce` is called once, with the arguments that the teacher is about to get for the first time."""

    teacher: Teacher
    announce: Callable[[Sequence[Conversation], int, int], None] | None = None

    def write(
        self, conversations: Sequence[Conversation], max_tokens: int, attempt: int
    ) -> Iterator[tuple[int, str | None]]:
        """Yields every index once, the cached ones first. What got no answer is None, and is asked again next time.

        An answer is stored as it is yielded, so slow work inside the caller's loop leaves a few waiting unstored.
        """
        places = defaultdict[str, list[int]](list)
        for index, conversation in enumerate(conversations):
            if stored := read_entry(SECTION, key := self._key(conversation, max_tokens, attempt)):
                yield index, json.loads(stored)
            else:
                places[key].append(index)
        if not (keys := list(places)):
            return
        asked = [conversations[places[key][0]] for key in keys]
        if self.announce:
            self.announce(asked, max_tokens, attempt)
            self.announce = None
        for at, text in self.teacher.write(asked, max_tokens, attempt):
            store(keys[at], text)
            yield from ((index, text) for index in places.pop(keys[at]))
        yield from ((index, None) for unanswered in places.values() for index in unanswered)

    def _key(self, conversation: Conversation, max_tokens: int, attempt: int) -> str:
        request = [self.teacher.identity, conversation, max_tokens, attempt]
        return digest_of(json.dumps(request, sort_keys=True).encode())


def store(key: str, value: object) -> None:
    """The texts tell what the rows hold, so only their owner may enter the folder."""
    with suppress(OSError):  # `write_entry` warns of a folder that cannot be written.
        (folder := cache_folder() / SECTION).mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    write_entry(SECTION, key, json.dumps(value).encode())
