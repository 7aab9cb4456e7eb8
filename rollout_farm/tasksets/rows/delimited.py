"""CSV and TSV. The header is the row that names the columns we want, whatever stands above it."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.rows.row import Row, column_key

_HEADER_WITHIN = 50
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
# How spreadsheets are told to keep leading zeros.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


def delimited_rows(lines: Iterator[str], name: str, wanted: Sequence[str], usual: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 64 << 20))
    head = list(islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    declared = _SEPARATOR_LINE.fullmatch(head[0])
    start, delimiter = _find_header(head, name, wanted, declared[1] if declared else usual + ",;\t|")
    records = _records(chain(head[start:], lines), name, delimiter, start)
    where, cells = next(records)
    header = [column_key(cell) for cell in cells]
    if repeated := next((key for key in header if key and header.count(key) > 1), None):
        raise ConfigError(f"{where}: two columns are called {repeated!r}; rename one")
    for where, cells in records:
        if [column_key(cell) for cell in cells if cell] == [key for key in header if key]:
            continue
        if _TOTAL.fullmatch(next(cell for cell in cells if cell)):
            raise ConfigError(f"{where}: this looks like a row of totals, not a task; remove it")
        for index, cell in enumerate(cells):
            # pandas and R write row numbers into a first column with no name.
            if cell and (index >= len(header) or not header[index]) and not (index == 0 and cell.isdigit()):
                raise ConfigError(
                    f"{where}: the cell {cell!r:.60} is under no header; name its column, or put quotes round text "
                    f"that holds {delimiter!r}"
                )
        cells += [""] * (len(header) - len(cells))
        yield Row({key: cell for key, cell in zip(header, cells, strict=False) if key}, where, delimiter == ";")


def _find_header(head: list[str], name: str, wanted: Sequence[str], delimiters: str) -> tuple[int, str]:
    keys = {column_key(column) for column in wanted}
    most, found = 0, (0, "")
    for index, line in enumerate(head):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if (count := len(keys.intersection(map(column_key, cells)))) > most:
                    most, found = count, (index, delimiter)
    if not most:
        first = next(line.strip() for line in head if line.strip())
        raise ConfigError(
            f"{name}: no header row names any of {', '.join(wanted)}; the file starts with {first!r:.100}"
        )
    return found


def _records(lines: Iterable[str], name: str, delimiter: str, skipped: int) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"{name}, line {skipped + 1}"
    try:
        for record in reader:
            cells = [found[1] if (found := _TEXT_FORMULA.fullmatch(cell)) else cell.strip() for cell in record]
            if any(cells):
                yield where, cells
            where = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise ConfigError(
            f'{where}: a quoted cell does not end where it should ({error}); write a quote inside a cell as ""'
        ) from None
