"""Opens the teacher that a run's settings name, and tells what a remote one will be sent."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from graftlm.config.settings import TrainFlags
from graftlm.core.chat_api import KEYS, ChatClient, Conversation
from graftlm.core.messages import warn
from graftlm.teacher.api import ApiTeacher
from graftlm.teacher.base import Teacher
from graftlm.teacher.cache import CachedTeacher

BYTES_PER_TOKEN, TOKENS_PER_TURN = 4, 4  # Bytes suit other scripts better than characters do.


def open_teacher(settings: TrainFlags, local: Callable[[str], Teacher], sent: str, attempts: int = 1) -> CachedTeacher:
    """`local` makes a teacher that has no URL from its name. `sent` is a phrase for what the conversations hold.

    The note counts the conversations of the first `write` that asks for any, each for up to `attempts` attempts.
    """
    assert settings.teacher
    if settings.teacher_url is None:
        return CachedTeacher(local(settings.teacher))
    teacher = ApiTeacher(settings.teacher, settings.teacher_url, os.environ.get(KEYS["teacher"], "").strip())
    return CachedTeacher(teacher, partial(_announce, teacher.client, sent, attempts))


def _announce(
    client: ChatClient, sent: str, attempts: int, conversations: Sequence[Conversation], max_tokens: int, attempt: int
) -> None:
    sizes = (len(turn["content"].encode()) for conversation in conversations for turn in conversation)
    out = round(sum(size / BYTES_PER_TOKEN + TOKENS_PER_TURN for size in sizes))
    back, retries = len(conversations) * max_tokens, attempts - attempt - 1
    where = f"Sending {sent} to {client.url.netloc.decode()}, for {client.model} to write texts."
    cost = f"That is {len(conversations):,} request(s), with about {out:,} tokens sent and up to {back:,} received."
    more = f" Asking again for rejected texts may add up to {retries * out:,} sent and {retries * back:,} received."
    # Rows leave the machine, so a quiet run says this too.
    warn(f"{where} {cost}{more if retries > 0 else ''}")
