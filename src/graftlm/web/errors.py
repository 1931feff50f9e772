"""The error with which a request is refused."""

from collections.abc import Mapping
from typing import Any

from graftlm.core.errors import GraftError


class HTTPError(GraftError):
    """An error with the status and the headers of its answer. `details` are more keys for the page that asked."""

    def __init__(
        self,
        status: int,
        fault: str,
        fix: str = "",
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        **details: Any,
    ) -> None:
        super().__init__(fault, fix, code)
        self.status, self.headers, self.details = status, headers, details
