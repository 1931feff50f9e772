"""A request's body, as JSON or as a form with uploads, to one dict."""

import json
from collections.abc import Collection
from typing import Any, NoReturn
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request

from graftlm.config.serving import Serving
from graftlm.core.cells import MAX_DEPTH, too_deep
from graftlm.core.errors import GraftError, first_line
from graftlm.serving.responses import APIError

PREFIX, MAX_PARTS = "inputs.", 1000


def read_json(body: bytes | str, settings: Serving, what: str = "The body") -> dict[str, Any]:
    body = body.encode(errors="surrogatepass") if isinstance(body, str) else body
    # Parsing holds up every other request, so what could only be refused afterwards is refused now.
    if body.count(b",") + body.count(b"[") > (most := 4 * max(settings.max_numbers, settings.max_characters)):
        raise APIError(413, "request_too_large", f"{what} has over {most:,} items. Send less.")

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not a number that JSON has")

    try:
        value = json.loads(body, parse_constant=refuse)
        if too_deep(value):
            raise RecursionError
    except RecursionError:
        raise GraftError(f"{what} nests lists and objects more than {MAX_DEPTH} deep. Flatten them.") from None
    except ValueError as error:
        raise GraftError(f"{what} is not JSON: {first_line(error)}.") from None
    if not isinstance(value, dict):
        raise GraftError(f'{what} must be a JSON object, as in {{"name": "value"}}.')
    return value


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_form(request: Request, keys: Collection[str], settings: Serving) -> dict[str, Any]:
    """Fields that are none of `keys`, or that start with "inputs.", are inputs. A repeated field is a list."""
    parts: dict[str, list[Any]] = {}
    most_bytes = int(settings.max_body_mb * 2**20)
    try:
        async with request.form(max_files=MAX_PARTS, max_fields=MAX_PARTS, max_part_size=most_bytes) as form:
            for name, part in form.multi_items():
                # A browser sends a file field that was left alone as a nameless, empty file.
                value = part if isinstance(part, str) else await part.read() or (b"" if part.filename else None)
                parts.setdefault(name, []).append(value)
    except GraftError:
        raise
    except (HTTPException, ValueError) as error:
        raise GraftError(f"The form cannot be read: {getattr(error, 'detail', None) or first_line(error)}") from None
    fields = {name: own[0] if len(own) == 1 else own for name, own in parts.items()}
    if not isinstance(inputs := fields.pop("inputs", "{}"), str | bytes):
        raise GraftError('Give the field "inputs" once, as a JSON object.')
    cells = read_json(inputs, settings, 'The field "inputs"')
    for name in [name for name in fields if name not in keys]:
        if (column := unquote(name.removeprefix(PREFIX))) in cells:
            raise GraftError(f"The input {column!r} is given twice. Give it once.")
        cells[column] = fields.pop(name)
    return fields | {"inputs": cells}
