"""The libraries that only an extra installs."""

from importlib.util import find_spec

from graftlm.core.errors import ResourceError


def require_extra(extra: str, module: str, job: str) -> None:
    if find_spec(module) is None:
        fault = f"{job} needs the library {module}, which comes with graftlm's extra {extra!r}."
        raise ResourceError(fault, f"Run `pip install '.[{extra}]'` in graftlm's folder.")
