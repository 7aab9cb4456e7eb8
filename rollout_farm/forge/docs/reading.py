"""The text of a folder's documents, in passages."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from rollout_farm.errors import ConfigError, describe, install_command
from rollout_farm.forge.item_taskset import Dropped
from rollout_farm.text_files import read_lines

_MOST_BYTES = 64 << 20
_TEXT = frozenset({"", ".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex"})
_CONVERTED = {
    ".htm": "text/html",
    ".html": "text/html",
    ".xhtml": "text/html",
    ".pdf": "application/pdf",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
}
_INLINE_TAGS = ["a", "b", "em", "i", "img", "strong", "svg"]
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f\xad\u200b\ufeff\ud800-\udfff]")
_BREAKS = (r"\n\n", r"\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s")


def files_in(folder: Path, but: Path) -> Iterator[Path]:
    """The files in a fixed order, except hidden ones and those under `but`. Unlistable folders come last."""
    closed: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=closed.append):
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() != but)
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")
    yield from (Path(error.filename) for error in closed)


def read_document(path: Path, encoding: str | None) -> str:
    """Raises Dropped if it has no text that we can read."""
    suffix = path.suffix.lower()
    if suffix not in {*_TEXT, *_CONVERTED}:
        raise Dropped("unsupported_document", f"{suffix} is none of text, Markdown, HTML, PDF and .docx")
    converter = _import_converter(path) if suffix in _CONVERTED else None
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is not a plain file of at most {_MOST_BYTES >> 20} MiB")
        text = _convert(converter, path, encoding) if converter else _plain(path, encoding)
    except Exception as error:  # A damaged file can make a parser raise anything.
        raise Dropped("unreadable_document", describe(error)) from None
    lines = (line.rstrip() for line in _INVISIBLE.sub("", unicodedata.normalize("NFC", text)).splitlines())
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines).replace("\xa0", " ")).strip()
    if not re.search(r"\w", text):
        raise Dropped("empty_document", "it has no text; a scan needs OCR first" if suffix == ".pdf" else "")
    return text


def passages(text: str, size: int) -> Iterator[str]:
    """Pieces of at most `size` characters, each cut at the strongest break in its second half."""
    start = 0
    while start < len(text):
        end = start + size
        for pattern in _BREAKS if end < len(text) else ():
            if breaks := list(re.compile(pattern).finditer(text, start + size // 2, end)):
                end = breaks[-1].end()
                break
        if passage := text[start:end].strip():
            yield passage
        start = end


def _plain(path: Path, encoding: str | None) -> str:
    text = "".join(read_lines(path, encoding))
    if "\0" in text:
        raise ValueError("it is not text")
    return text


def _import_converter(path: Path) -> ModuleType:
    try:
        import kreuzberg
    except ImportError:
        raise ConfigError(
            f"reading {path} needs another package; leave it out with `include`, or run: {install_command('forge')}"
        ) from None
    return kreuzberg


def _convert(kreuzberg: ModuleType, path: Path, encoding: str | None) -> str:
    kind = _CONVERTED[path.suffix.lower()]
    is_page = kind == "text/html"
    config = kreuzberg.ExtractionConfig(
        use_cache=False,  # It would leave the documents' text in another folder.
        enable_quality_processing=False,
        output_format="markdown" if is_page else "plain",  # Its plain text of a page leaves parts out.
        html_options={"strip_tags": _INLINE_TAGS, "preprocessing": {"enabled": False}},
    )
    data = _plain(path, encoding).encode() if is_page else path.read_bytes()
    return str(kreuzberg.extract_bytes_sync(data, kind, config).content)
