"""CSV and TSV."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.rows.grid import HEADER_WITHIN, Record, grid_rows, header_score
from rollout_farm.tasksets.rows.row import Row

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
# How spreadsheets are told to keep leading zeros.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')
# As a program quotes a cell: whole, and for a reason.
_QUOTED = re.compile(r'"(?=\s|.*(?:[,;]|""|\s"\Z)|"\Z)(?:[^"]|"")*+"')


def delimited_rows(lines: Iterator[str], name: str, wanted: Sequence[str], usual: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 64 << 20))
    head = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    declared = _SEPARATOR_LINE.fullmatch(head[0])
    start, delimiter = _find_header(head, name, wanted, declared[1] if declared else usual + ",;\t|")
    body: Iterable[str] = chain(head[start:], lines)
    quotes_are_text = delimiter == "\t" and _quotes_are_text(body := list(body))
    # A space after the delimiter is part of the cell, unless the header shows it to be the file's style.
    padded = f"{delimiter} " in head[start]
    yield from grid_rows(_records(body, name, delimiter, start, padded, quotes_are_text), delimiter)


def _find_header(head: list[str], name: str, wanted: Sequence[str], delimiters: str) -> tuple[int, str]:
    most, found = 0, (0, "")
    for index, line in enumerate(head):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if (count := header_score(cells, wanted)) > most:
                    most, found = count, (index, delimiter)
    if not most:
        first = next(line.strip() for line in head if line.strip())
        raise ConfigError(
            f"{name}: no header row names any of {', '.join(wanted)}; the file starts with {first!r:.100}"
        )
    return found


def _quotes_are_text(lines: list[str]) -> bool:
    """Spreadsheets quote TSV as they do CSV. Other programs only join cells with tabs, and quotes mean nothing."""
    rows = [line.removesuffix("\n").split("\t") for line in lines if '"' in line]
    if '"' in lines[0] or any(len(row) != lines[0].count("\t") + 1 for row in rows):
        return False
    return any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for row in rows for cell in row)


def _records(
    lines: Iterable[str], name: str, delimiter: str, skipped: int, padded: bool, quotes_are_text: bool
) -> Iterator[Record]:
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=padded,
        strict=True,
        quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
    )
    where = f"{name}, line {skipped + 1}"
    try:
        for record in reader:
            yield where, [found[1] if (found := _TEXT_FORMULA.fullmatch(cell)) else cell for cell in record]
            where = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise ConfigError(
            f'{where}: a quoted cell does not end where it should ({error}); write a quote inside a cell as ""'
        ) from None
