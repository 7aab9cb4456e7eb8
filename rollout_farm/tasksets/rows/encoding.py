"""Works out a text file's encoding, or says that it cannot."""

import codecs
import re
from pathlib import Path

from rollout_farm.errors import ConfigError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Almost any bytes decode as Windows-1252. These are signs of something else: codes that it leaves undefined or rare
# (accents on a Mac or in DOS), whole words outside ASCII, a symbol or a capital inside a word, or stretches of UTF-8.
_NOT_WESTERN = re.compile(
    rb"[\x81\x83\x87\x88\x8a\x8d-\x90\x9a\x9d-\x9f]|[\xa1-\xff]{4}|[a-z][\x82\x84\x86\xa1-\xa5\xb3\xb9\xc0-\xd6][a-z]"
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"
)


def detect_encoding(path: Path, declared: str | None) -> str:
    """An encoding in which the whole file decodes."""
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise ConfigError(f"{path} is a workbook, an archive or Parquet, not text; save it as CSV or JSONL")
    if head.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    encoding = declared or next((name for mark, name in _MARKS if head.startswith(mark)), None)
    if encoding is None and head.count(0) > len(head) // 8:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if (line := _undecodable_line(path, encoding or "utf-8")) is None:
        return encoding or "utf-8"
    if encoding is None and not head.startswith(codecs.BOM_UTF8):
        with path.open("rb") as file:
            if not any(_NOT_WESTERN.search(raw) for raw in file):
                return "cp1252"
    raise ConfigError(
        f"{path}, line {line}: the text is not {encoding or 'UTF-8'}; save the file as UTF-8, or set `encoding`"
    )


def _undecodable_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        try:
            while chunk := file.read(1 << 20):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:
            return line
    return None
