"""Reads a request's body, and checks it against its model and the server's limits."""

import base64
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request

from graftlm.config.serving import Serving
from graftlm.config.settings import Decoding, Reading
from graftlm.core.cells import MAX_DEPTH, Limits, Origin, TimeSpan, is_empty, to_text, too_deep
from graftlm.core.errors import DataError, GraftError, SettingError, choices, first_line
from graftlm.core.messages import quiet, shorten
from graftlm.engine.budget import require_room_for
from graftlm.engine.rows import under_rules
from graftlm.media.files import decode_uri, is_data_uri
from graftlm.model.new_rows import changed_constants, check_columns
from graftlm.model.parsing import parse_rows
from graftlm.model.preprocessor import TokenizedRow
from graftlm.server.models import ServedModel
from graftlm.tables.layouts.chat import chat_of
from graftlm.tables.shaping import shape_row
from graftlm.tables.table import Table, match_column
from graftlm.web.errors import HTTPError

PREFIX = "inputs."  # It marks a form's field as an input, even if a setting has the same name.
MAX_PARTS, MAX_STOPS, MAX_STOP_CHARACTERS = 1000, 16, 200
_FROM_URL_SAFE = str.maketrans("-_", "+/", " \r\n")  # It turns wrapped or URL-safe base64 into the plain kind.


def given_twice(column: str) -> DataError:
    return DataError(f"The input {column!r} is given twice.", "Give it once.")


def read_json(body: bytes | str, settings: Serving, what: str = "The body") -> dict[str, Any]:
    body = body.encode(errors="surrogatepass") if isinstance(body, str) else body
    # Parsing holds the GIL and so delays all requests. A body with more items than any limit allows is not parsed.
    if body.count(b",") + body.count(b"[") > (most := 4 * max(settings.max_numbers, settings.max_characters)):
        raise HTTPError(413, f"{what} has over {most:,} items.", "Send less.", "request_too_large")

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not a number that JSON has")

    try:
        value = json.loads(body, parse_constant=refuse)
        if too_deep(value):
            raise RecursionError
    except RecursionError:
        raise DataError(f"{what} nests lists and objects more than {MAX_DEPTH} deep.", "Flatten them.") from None
    except ValueError as error:
        raise DataError(f"{what} is not JSON: {first_line(error)}.") from None
    if not isinstance(value, dict):
        raise DataError(f"{what} must be a JSON object.", 'Send one such as {"name": "value"}.')
    return value


async def read_form(request: Request, keys: Collection[str], settings: Serving) -> dict[str, Any]:
    """Returns a form in the shape of a JSON body. Fields other than `keys` are inputs, and a repeated one is a list."""
    parts: dict[str, list[Any]] = {}
    most_bytes = int(settings.max_body_mb * 2**20)
    try:
        async with request.form(max_files=MAX_PARTS, max_fields=MAX_PARTS, max_part_size=most_bytes) as form:
            for name, part in form.multi_items():
                # A browser sends a file field that was left alone as a nameless, empty file.
                value = part if isinstance(part, str) else await part.read() or (b"" if part.filename else None)
                parts.setdefault(name, []).append(value)
    except (HTTPException, ValueError) as error:
        raise DataError(f"The form cannot be read: {getattr(error, 'detail', None) or first_line(error)}") from None
    fields = {name: values[0] if len(values) == 1 else values for name, values in parts.items()}
    if not isinstance(inputs := fields.pop("inputs", "{}"), str | bytes):
        raise DataError('The field "inputs" is repeated or empty.', "Give it once, as a JSON object.")
    cells = read_json(inputs, settings, 'The field "inputs"')
    for name in [name for name in fields if name not in keys]:
        if (column := unquote(name.removeprefix(PREFIX))) in cells:
            raise given_twice(column)
        cells[column] = fields.pop(name)
    if isinstance(schema := fields.get("schema"), str | bytes):
        fields["schema"] = read_json(schema, settings, 'The field "schema"')
    return fields | {"inputs": cells}


class _RequestTable(Table):
    def where(self, index: int, column: str | None = None) -> str:
        return f"The input {column!r}" if column else self.name

    def error(self, number: int, line: int, column: str, fault: Any) -> GraftError:
        return DataError(f"{self.where(0, column)}: {fault}.")


def check_row(
    served: ServedModel, cells: Any, settings: Serving, decoding: Decoding | None = None, keep_filled: bool = False
) -> tuple[TokenizedRow, int | None, list[str]]:
    """Returns the parsed row, its number of vectors if every encoder states it, and warnings for the client."""
    if not isinstance(cells, Mapping):
        fix = f"Give it as an object, with the keys: {', '.join(served.schemas)}."
        raise DataError('"inputs" is missing, or is no object.', fix)
    quoted = served.model.quoted(decoding) if decoding else []
    model, cells = served.model, match_inputs(served, cells, quoted)
    with quiet():
        table = shape_row(_RequestTable("The request", list(cells), [cells]), Reading(), model.spec.recipe)
    if len(table.rows) > 1:
        raise DataError(f"The inputs hold {len(table.rows)} examples.", "Send one in each request.")
    warnings = list(changed_constants(table, model.spec.constants))
    if (chat := chat_of(model.spec.recipe)) and table.rows:
        unread = chat.unread(table.rows[0], served.schemas)
        warnings += [f"The conversation's {part!r} was not read: it is no input of the model." for part in unread]
    whole = _RequestTable("The request", table.columns, table.rows or [{}], recipe=table.recipe)
    cells = {name: whole.rows[0].get(name) for name in table.columns if name in served.schemas}
    cells = {name: _files(cell, name) if served.media_type(name) else cell for name, cell in cells.items()}
    cells |= {name: cell for name, cell in whole.rows[0].items() if name in model.spec.constants}
    table = _RequestTable("The request", list(cells), [cells], recipe=table.recipe)  # It looks for no files.
    limits = Limits(served.max_characters(settings), settings.max_numbers, settings.max_pixels, settings.max_seconds)
    with quiet():
        check_columns(table, model.spec.columns, model.columns.constants)
        rows, broken = parse_rows(table, model.columns, Origin(None, limits=limits), [0])
        rows, clashes = under_rules(model, whole, rows, decoding, keep_filled) if decoding else (rows, [])
    if faults := broken + clashes:
        raise DataError(faults[0].message)
    row = rows[0]
    kept = [*getattr(row, "given", {}).values(), *model.columns.named_cells(row, quoted).values()]
    is_long = sum(map(len, kept)) > settings.max_characters  # Such texts are not even tokenized.
    if is_long or sum(len(model.template.value(text)) for text in kept) > settings.max_tokens:
        raise DataError(f"The cells that the text must have take over {settings.max_tokens} tokens.", "Shorten them.")
    filled = [(spec.name, encoder, [row[spec.name]]) for spec, encoder in model.columns if spec.name in row]
    counts = [encoder.expected_vector_count(cell) for _, encoder, cell in filled if encoder.projects]
    vectors = check_vector_count(round(sum(filter(None, counts))), settings)
    unusual = {name: encoder.warning_for_new_values(cell) for name, encoder, cell in filled}
    warnings += [f"The input {name!r}: {warning}" for name, warning in unusual.items() if warning]
    warnings += model.spec.warnings_for(decoding)
    tokenized = model.preprocessor.tokenize_row(row, decoding.prompt if decoding else "")
    require_room_for(served.runtime, tokenized, "The request", decoding)
    if model.perception:
        check_vector_count(vectors + len(model.perception.tokens(row)), settings)
    if tokenized.cut and (room := tokenized.instruction.room) < (model.spec.max_source_tokens or 0):
        warnings.append(f"The inputs were cut to the {room} tokens that the prompt leaves them.")
    elif tokenized.cut:
        warnings.append(f"The inputs were cut to {model.spec.max_source_tokens} tokens, as in training.")
    if not row:
        warnings.append("There are no inputs, so nothing guides the text.")
    return tokenized, None if None in counts else vectors, warnings


def check_vector_count(count: int, settings: Serving) -> int:
    if count > settings.max_vectors:
        raise DataError(f"The inputs make {count:,} vectors, and the limit is {settings.max_vectors:,}.", "Send less.")
    return count


def match_inputs(served: ServedModel, cells: Mapping[str, Any], quoted: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the cells under the model's column names. The training table's other columns are allowed too."""
    named, columns, others = {}, list(served.schemas), [*served.model.spec.other_columns, *quoted]
    for name, cell in cells.items():
        if (column := match_column(name, columns)) and column in named:
            raise given_twice(column)
        if (column := column or match_column(name, others)) is None:
            raise DataError(f"The model {served.name!r} has no input {name[:200]!r}.", choices(name, columns))
        named[column] = cell
    return named


def _files(cell: Any, column: str) -> Any:
    """Decodes a cell's files to bytes, so that no encoder takes a request's text for a path."""
    if isinstance(cell, TimeSpan):
        return replace(cell, recording=_files(cell.recording, column))
    if isinstance(cell, list):
        return [_file(item, column) for item in cell if not is_empty(item)]
    return None if is_empty(cell) else _file(cell, column)


def _file(cell: Any, column: str) -> bytes:
    if isinstance(cell, bytes):
        return cell
    with suppress(ValueError):
        if isinstance(cell, str) and is_data_uri(cell):
            return decode_uri(cell)
        if isinstance(cell, str):
            text = cell.translate(_FROM_URL_SAFE).rstrip("=")
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    fix = "The server opens no path or URL, so send the file itself: as an upload, in base64, or as a data: URI."
    raise DataError(f"The input {column!r}: {shorten(repr(cell))} is not base64.", fix)


def check_decoding(served: ServedModel, overrides: Mapping[str, Any], settings: Serving) -> Decoding:
    """Returns the model's stored decoding settings with a request's on top, if they are within the limits."""
    stored = served.model.spec.decoding
    if "max_tokens" not in settings.model_fields_set and stored.usual_tokens:  # Its usual texts must not be cut off.
        settings = settings.replace(max_tokens=max(settings.max_tokens, stored.max_new_tokens))
    stored = stored.overridden({"max_new_tokens": min(stored.max_new_tokens, settings.max_tokens)})
    decoding = stored.overridden(overrides)
    if overrides.get("max_new_tokens") is None and decoding.min_new_tokens <= settings.max_tokens:
        decoding = decoding.replace(max_new_tokens=min(decoding.max_new_tokens, settings.max_tokens))
    if huge := next((key for key, value in decoding if isinstance(value, int | float) and abs(value) >= 2**63), None):
        raise SettingError(f"The setting {huge!r} is too large.")
    if decoding.max_new_tokens > settings.max_tokens:
        raise SettingError(f"This server writes at most {settings.max_tokens} tokens.", "Ask for fewer.")
    if len(decoding.prompt) > settings.max_characters:
        raise SettingError(f"The prompt has over {settings.max_characters:,} characters.", "Shorten it.")
    check_count(decoding.width if decoding.width != stored.width else 1, settings)
    if len(decoding.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in decoding.stop):
        fix = f"Give at most {MAX_STOPS}, of at most {MAX_STOP_CHARACTERS} characters."
        raise SettingError("The stop strings are too many or too long.", fix)
    return decoding


def check_count(count: int, settings: Serving) -> None:
    if count > settings.max_candidates:
        fault = f"That is {count} beams, candidates or texts, and a request may have {settings.max_candidates}."
        raise SettingError(fault, "Ask for fewer, or send several requests.")


def check_scored_texts(served: ServedModel, texts: list[Any], settings: Serving) -> None:
    check_count(len(texts), settings)
    template = served.model.template
    for text in texts:
        try:
            if not isinstance(text, str):
                raise ValueError("it is not a string")
            if len(text) > settings.max_characters or len(template.target(to_text(text))) > settings.max_tokens:
                raise ValueError(f"this server scores at most {settings.max_tokens} tokens. Shorten it")
        except ValueError as error:
            raise DataError(f"The text {shorten(repr(text), 40)} cannot be scored: {error}.") from None
