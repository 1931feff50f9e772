"""A teacher or a judge behind an API, as it is set in the page.

The workspace keeps its name and its address, so that the page can offer them again. The key lives only in the memory
of the app's processes. Nothing is sent until the user has connected it in this run, so a workspace from elsewhere
cannot send a row anywhere.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from graftlm.app.workspace import Record
from graftlm.core.chat_api import KEYS, PROBE, ChatClient, Role, Unanswered
from graftlm.core.errors import GraftError, SettingError

PROBE_SECONDS = 60


@dataclass(frozen=True)
class Service:
    model: str
    url: str
    key: str = field(repr=False)

    def is_stored_as(self, record: Record) -> bool:
        return (self.model, self.url) == (record["model"], record["url"])


Services = dict[Role, Service]


def try_out(role: Role, service: Service) -> None:
    """Asks the API for one word. That sends no row."""
    fix = "Check the model's name, the key and the address, which is like https://HOST/v1 and has no password in it."
    if "://" in service.model or service.model == "none":
        raise SettingError("That is not a model's name.", fix)
    try:
        client = ChatClient(role, service.model, service.url, service.key, PROBE_SECONDS)
        client.ask(PROBE, [{"max_tokens": 16}, {"max_completion_tokens": 16}])
    except Unanswered as failure:
        raise SettingError(f"The {role}'s server {failure}.", fix) from None
    except GraftError as error:
        raise SettingError(error.fault, fix) from None


def settings_for(services: Mapping[Role, Service]) -> Record:
    """Returns the library's settings, and puts each key where the library looks for it in this process.

    That replaces a key from the app's own environment, which may be meant for another address.
    """
    settings: Record = {}
    for role, service in services.items():
        os.environ[KEYS[role]] = service.key
        settings |= {role: service.model, f"{role}_url": service.url}
    return settings
