"""What a request asks for, checked against its model and the server's limits."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graftlm.config.decoding import Decoding
from graftlm.config.serving import Serving
from graftlm.core.cells import Limits, Origin, is_empty, to_text
from graftlm.core.console import quiet, shorten
from graftlm.core.errors import GraftError, choices
from graftlm.data.media.files import decode_uri, is_data_uri
from graftlm.data.table import Table, match_column
from graftlm.inference.rows import check_columns
from graftlm.model.parsing import parse_rows
from graftlm.model.preprocessor import TokenizedRow
from graftlm.serving.models import Served

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 200
_URL_SAFE = str.maketrans("-_", "+/", " \r\n")


@dataclass(frozen=True)
class Row:
    inputs: TokenizedRow
    tokens: int  # that the LM reads, and the vectors
    warnings: list[str]


class _Request(Table):
    def where(self, index: int, column: str | None = None) -> str:
        return f"The input {column!r}"


def check_row(served: Served, cells: Any, settings: Serving) -> Row:
    if not isinstance(cells, Mapping):
        raise GraftError(f'Give "inputs" as an object, with the keys: {", ".join(served.schemas)}.')
    model, named = served.model, name_columns(served, cells)
    given = {name: _files(cell, name) if served.media(name) else cell for name, cell in named.items()}
    table = _Request("The request", list(given), [given])
    limits = Limits(settings.max_characters, settings.max_numbers, settings.max_pixels, settings.max_seconds)
    with quiet():
        check_columns(table, model.columns, ())
        parsed = parse_rows(table, model.columns, Origin(None, limits=limits), [0])
    if parsed.broken:
        raise GraftError(parsed.broken[0].message)
    row = parsed.rows[0]
    filled = [(spec.name, encoder, [row[spec.name]]) for spec, encoder in model.columns if spec.name in row]
    vectors = round(sum(encoder.describe(own).get("slots", 1) for _, encoder, own in filled if encoder.projects))
    if vectors > settings.max_vectors:
        raise GraftError(f"The inputs make {vectors:,} vectors, and the limit is {settings.max_vectors:,}. Send less.")
    warnings = [f"The input {name!r}: {remark}" for name, encoder, own in filled if (remark := encoder.remark(own))]
    known = model.preprocessor.known(row)
    warnings += [f"The inputs were cut to {model.spec.max_source_tokens} tokens, as in training."] * known.cut
    warnings += ["There are no inputs, so nothing guides the text."] * (not row)
    return Row(known, len(known.ids) + vectors, warnings)


def name_columns(served: Served, cells: Mapping[str, Any]) -> dict[str, Any]:
    """Under the model's spellings. The training table's other columns are passed over, so a whole row can be sent."""
    named, columns = {}, list(served.schemas)
    for name, cell in cells.items():
        if (column := match_column(name, columns)) in named:
            raise GraftError(f"The input {column!r} is given twice. Give it once.")
        if column is not None:
            named[column] = cell
        elif match_column(name, served.model.spec.other_columns) is None:
            raise GraftError(f"The model {served.name!r} has no input {name[:200]!r}. {choices(name, columns)}")
    return named


def _files(cell: Any, column: str) -> Any:
    """Bytes, so that no encoder takes a request's text for a path."""
    if isinstance(cell, list):
        return [_file(own, column) for own in cell if not is_empty(own)]
    return None if is_empty(cell) else _file(cell, column)


def _file(cell: Any, column: str) -> bytes:
    try:
        if isinstance(cell, bytes):
            return cell
        if isinstance(cell, str) and is_data_uri(cell):
            return decode_uri(cell)
        if isinstance(cell, str):
            text = cell.translate(_URL_SAFE).rstrip("=")
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        pass
    raise GraftError(
        f"The input {column!r}: {shorten(repr(cell))} is not base64. The server opens no path or URL, "
        "so send the file itself: as an upload, in base64, or as a data: URI."
    )


def check_decoding(served: Served, given: Mapping[str, Any], settings: Serving) -> Decoding:
    stored = served.model.spec.decoding
    stored = stored.overridden({"max_new_tokens": min(stored.max_new_tokens, settings.max_tokens)})
    decoding = stored.overridden(given)
    if huge := next((key for key, own in decoding if isinstance(own, int | float) and abs(own) >= 2**63), None):
        raise GraftError(f"The setting {huge!r} is too large.")
    if decoding.max_new_tokens > settings.max_tokens:
        raise GraftError(f"This server writes at most {settings.max_tokens} tokens. Ask for fewer.")
    check_count(decoding.width if decoding.width != stored.width else 1, settings)
    if len(decoding.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in decoding.stop):
        raise GraftError(f"Give at most {MAX_STOPS} stop strings, of at most {MAX_STOP_CHARACTERS} characters.")
    return decoding


def check_count(count: int, settings: Serving) -> None:
    if count > settings.max_candidates:
        raise GraftError(
            f"That is {count} beams, candidates or texts, and a request may have {settings.max_candidates}. "
            "Ask for fewer, or send several requests."
        )


def check_texts(served: Served, texts: list[Any], settings: Serving) -> None:
    """Texts to score."""
    check_count(len(texts), settings)
    for text in texts:
        try:
            if not isinstance(text, str):
                raise ValueError("it is not a string")
            if (
                len(text) > settings.max_characters
                or len(served.model.template.target(to_text(text))) > settings.max_tokens
            ):
                raise ValueError(f"this server scores at most {settings.max_tokens} tokens. Shorten it")
        except ValueError as error:
            raise GraftError(f"The text {shorten(repr(text), 40)} cannot be scored: {error}.") from None
