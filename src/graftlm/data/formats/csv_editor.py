"""Sets cells in a CSV file's own text, so that its title rows, quotes, line ends and encoding stay as they are."""

import re
from itertools import accumulate
from pathlib import Path

from graftlm.core.messages import warn
from graftlm.data.formats.base import Output
from graftlm.data.formats.csv import Layout, new_text, quote, warn_of_formulas

_LINE = re.compile(r"[^\r\n]*(?:\r+\n|\r|\n)")


def edited_csv(source: Path, output: Output) -> bytes | None:
    """Returns `source` with the output's new cells. It is None for a file that cannot be changed safely in place."""
    table, layout = output.table, output.table.layout
    if not (isinstance(layout, Layout) and (separator := table.delimiter)) or (output.added and not layout.has_header):
        return None
    try:
        if (text := (content := source.read_bytes()).decode(layout.encoding)).encode(layout.encoding) != content:
            return None
    except UnicodeError:  # It is compressed.
        return None
    starts, plain = [0, *accumulate(map(len, _LINE.findall(text)))], rf"[^{re.escape(separator)}\r\n]*"
    cell = re.compile(rf'"[^"]*+(?:""[^"]*+)*+"|{plain}')
    positions = layout.positions | {name: layout.width + offset for offset, name in enumerate(output.added)}
    pieces, done, guarded = list[str](), 0, 0

    def set_cells(line: int, old: dict[str, str], new: dict[str, str]) -> bool:
        """Returns False unless the record that starts on `line` has exactly the `old` cells."""
        nonlocal done
        if line > len(starts) or (start := starts[line - 1]) < done:
            return False
        cells, end = list[str](), start - 1
        while (not cells or text.startswith(separator, end)) and (found := cell.match(text, end + 1)):
            cells.append(found[0])
            end = found.end()
        cells += [""] * (max(positions.values()) + 1 - len(cells))
        if any(_unquoted(cells[at]) != old.get(name, "") for name, at in positions.items()):
            return False
        for name, value in new.items():
            cells[positions[name]] = quote(value, separator)
        pieces.extend((text[done:start], separator.join(cells)))
        done = end
        return True

    if output.added and not set_cells(layout.header_line, layout.headers, {name: name for name in output.added}):
        return None
    for row in output:
        if (old := row.chunk.rows[row.position]) and (row.new or output.added):
            texts = {name: new_text(row, name) for name in row.new}
            guarded += sum(is_guarded for _, is_guarded in texts.values())
            if not set_cells(row.chunk.line(row.position), old, {name: value for name, (value, _) in texts.items()}):
                return None
    warn_of_formulas(guarded)
    whole = "".join([*pieces, text[done:]])
    try:
        return whole.encode(layout.encoding)
    except UnicodeEncodeError:
        warn(f"A new text has a character that {layout.encoding} lacks, so the file is now in UTF-8.")
        return whole.encode("utf-8-sig")


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
