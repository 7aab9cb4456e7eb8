"""Cells under a header, as in CSV, TSV and workbooks. The header is the row that names the columns we want."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.rows.row import Row, column_key

Record = tuple[str, list[str]]
"""Where it is, and its cells."""

HEADER_WITHIN = 50
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)


def header_score(cells: Iterable[str], wanted: Sequence[str]) -> int:
    keys = {column_key(name) for column in wanted for name in (column, column.partition(".")[0])}
    return len(keys.intersection(map(column_key, cells)))


def grid_rows(records: Iterator[Record], delimiter: str = "") -> Iterator[Row]:
    """The first record is the header."""
    where, cells = next(records)
    header = [column_key(cell) for cell in cells]
    if repeated := next((key for key in header if key and header.count(key) > 1), None):
        raise ConfigError(f"{where}: two columns are called {repeated!r}; rename one")
    names, sums = [key for key in header if key], dict.fromkeys(header, 0.0)
    for where, cells in records:
        filled = [cell.strip() for cell in cells if cell.strip()]
        if not filled or (len(filled) == len(names) and list(map(column_key, filled)) == names):
            continue
        values = {key: cell for key, cell in zip(header, cells + [""] * len(header), strict=False) if key}
        amounts = {key: _amount(cell, delimiter) for key, cell in values.items()}
        adds_up = any(amount and math.isclose(amount, sums[key]) for key, amount in amounts.items())
        if _TOTAL.fullmatch(filled[0]) and (adds_up or len(filled) < len(names)):
            yield Row({}, where, flaw="this looks like a row of totals, not a task; remove it")
        elif stray := _stray_cell(cells, header):
            advice = f", or put quotes round text that holds {delimiter!r}" if delimiter else ""
            yield Row({}, where, flaw=f"the cell {stray!r:.60} is under no header; name its column{advice}")
        else:
            sums = {key: sums[key] + amount for key, amount in amounts.items()}
            yield Row(values, where, delimiter)


def _stray_cell(cells: list[str], header: list[str]) -> str | None:
    for index, cell in enumerate(map(str.strip, cells)):
        # pandas and R write row numbers into a first column with no name.
        if cell and (index >= len(header) or not header[index]) and not (index == 0 and cell.isdigit()):
            return cell
    return None


def _amount(cell: str, delimiter: str) -> float:
    try:
        return float(cell[:40].replace(",", "." if delimiter == ";" else "").strip("$€£% "))
    except ValueError:
        return 0
