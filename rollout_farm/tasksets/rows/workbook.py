"""Excel workbooks. A cell is text, as it would be in a CSV file, but a number keeps all its digits."""

import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from rollout_farm.errors import ConfigError, describe
from rollout_farm.tasksets.rows.grid import HEADER_WITHIN, grid_rows, header_score
from rollout_farm.tasksets.rows.row import Row

_LITERAL_IN_FORMAT = re.compile(r'"[^"]*"|\\.')


def workbook_rows(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[Row]:
    sheets = _read(path, sheet)
    scores = {name: [header_score(row, wanted) for row in rows[:HEADER_WITHIN]] for name, rows in sheets.items()}
    if not (best := max((score for each in scores.values() for score in each), default=0)):
        raise ConfigError(
            f"{path}: no header row names any of {', '.join(wanted)}, in {' or '.join(map(repr, sheets))}"
        )
    # A sheet of notes may name one column. One that names two is a table of tasks.
    name, *others = (name for name, each in scores.items() if max(each, default=0) >= min(best, 2))
    if others:
        raise ConfigError(f"{path}: the sheets {', '.join(map(repr, (name, *others)))} all hold tasks; set `sheet`")
    records = [(f"{path}, row {number}", row) for number, row in enumerate(sheets[name], 1)]
    return grid_rows(iter(records[scores[name].index(best) :]))


def _read(path: Path, sheet: str | None) -> dict[str, list[list[str]]]:
    """The sheet that is named, or else all that are not hidden."""
    import openpyxl

    sheets = {}
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # Of styles that it would not save.
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for each in book.worksheets:
                if each.title == sheet if sheet else each.sheet_state == "visible":
                    each.reset_dimensions()  # Some programs declare too small a sheet.
                    sheets[each.title] = [[_text(cell) for cell in row] for row in each.iter_rows()]
        except Exception as error:
            raise ConfigError(f"{path} is not a readable workbook: {describe(error)}") from error
    if sheet and not sheets:
        raise ConfigError(f"{path} has no sheet {sheet!r}; it has {', '.join(map(repr, book.sheetnames))}")
    return sheets


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match cell.value:
        case None:
            return ""
        case str(text):
            return str(unescape(text)).replace("\r\n", "\n")
        case bool(flag):
            return str(flag).upper()
        case datetime() as moment if moment.time() == time():
            return moment.date().isoformat()
        case int() | float() as number:
            shown = _LITERAL_IN_FORMAT.sub("", cell.number_format or "")
            exact = Decimal(f"{number:.15g}" if isinstance(number, float) else number)  # Excel's own precision.
            if "%" in shown:
                return f"{(exact * 100).normalize():f}%"
            return f"{exact:f}".zfill(len(shown) if set(shown) == {"0"} else 0)
    return str(cell.value)
