"""Reads the text files that people save: configs, tables, instructions and documents."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from rollout_farm.errors import ConfigError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Almost any bytes decode as Windows-1252. chardet gets these others to choose from, so that they do not pass for it.
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp850", "mac-roman", "cp932", "cp949", "gb18030")
# What chardet takes for Windows-1252 all the same: a lone accent from a Mac or from DOS, and UTF-8 with a stray byte.
_GARBLED = re.compile(rb"[\x81-\x83\x87\x88\x8a\x8d-\x90\x9a\x9d-\x9f]|[\xc2\xc3\xe2][\x80-\xbf]")


def read_text(path: Path) -> str:
    """The whole text, with "\\n" for every kind of line end. Raises OSError or ConfigError."""
    return "".join(_decode(io.BytesIO(path.read_bytes()), path, None, "save the file as UTF-8"))


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The same line by line, for a file whose section of the config has an `encoding` key."""
    with path.open("rb") as file:
        yield from _decode(file, path, encoding, "save the file as UTF-8, or set `encoding`")


def _decode(file: BinaryIO, path: Path, encoding: str | None, advice: str) -> Iterator[str]:
    encoding, number = encoding or _guess_encoding(file), 0
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding) as text:
            for number, line in enumerate(text, 1):
                if number == 1 and line.startswith("version https://git-lfs"):
                    raise ConfigError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
                # Files that were joined have a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError as error:
        number += 1 + (error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0)
        raise ConfigError(f"{path}, line {number}: the text is not {encoding.upper()}; {advice}") from None


def _guess_encoding(file: BinaryIO) -> str:
    """Unicode or Windows-1252. Anything else is left to fail as UTF-8, as a wrong guess would garble it unseen."""
    # Plain ASCII tells chardet nothing, and a large file's first accent may be on its last line.
    blocks = (block for block in iter(lambda: file.read(1024), b"") if not block.isascii() or b"\0" in block)
    if not (sample := b"".join(islice(blocks, 256))):
        return "utf-8"
    import chardet

    found = chardet.detect(sample.rstrip(b"\x1a"), include_encodings=_UNICODE + _CODE_PAGES, compat_names=False)
    if (guess := found["encoding"] or "utf-8") in _UNICODE:
        return guess
    is_western = sample.decode(guess, "replace") == sample.decode("cp1252", "replace")
    return "cp1252" if is_western and not _GARBLED.search(sample) else "utf-8"
