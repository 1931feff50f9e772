"""The libraries that only an extra installs, and those that another library is not to import."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from graftlm.core.errors import ResourceError


def require_extra(extra: str, module: str, job: str) -> None:
    if find_spec(module) is None:
        fault = f"{job} needs the library {module}, which comes with graftlm's extra {extra!r}."
        raise ResourceError(fault, f"Run `pip install '.[{extra}]'` in graftlm's folder.")


@contextmanager
def hidden(library: str) -> Iterator[None]:
    """Meanwhile the library seems not to be installed."""
    modules: dict[str, Any] = sys.modules
    imported, modules[library] = modules.get(library), None
    try:
        yield
    finally:
        del modules[library]
        modules.update({library: imported} if imported else {})
