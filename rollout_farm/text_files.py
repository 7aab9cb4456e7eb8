"""Reads the text files that people save: configs, tables, instructions and documents."""

import io
import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from rollout_farm.errors import ConfigError

_log = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """The whole text, with "\\n" for every kind of line end. Raises OSError or ConfigError."""
    return "".join(_decode(io.BytesIO(path.read_bytes()), path, None, "save the file as UTF-8"))


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The same line by line, for a file whose section of the config has an `encoding` key."""
    with path.open("rb") as file:
        yield from _decode(file, path, encoding, "save the file as UTF-8, or set `encoding`")


def _decode(file: BinaryIO, path: Path, named: str | None, advice: str) -> Iterator[str]:
    encoding, number = named or _detect(file), 0
    if not named and not encoding.startswith("utf"):
        _log.warning("%s is not UTF-8, and is read as %s. If that garbles it, %s", path, encoding, advice)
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


def _detect(file: BinaryIO) -> str:
    import chardet

    # A large file's first accent may be on its last line, so the sample leaves out what is plain ASCII.
    blocks = (block for block in iter(lambda: file.read(1024), b"") if not block.isascii() or b"\0" in block)
    sample = b"".join(islice(blocks, 256)).rstrip(b"\x1a")
    # chardet takes UTF-8 with a stray byte for a code page, which garbles every line. As UTF-8, that line is refused.
    text = sample.decode(errors="replace")
    if 0 < 2 * text.count("\ufffd") <= sum(not character.isascii() for character in text):
        return "utf-8"
    found = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=("koi8-r", "koi8-u"),  # A lone multiplication sign would pass for a letter of theirs.
        prefer_superset=True,
        compat_names=False,
    )
    return found["encoding"] or "utf-8"
