"""Passages in an SQLite file, searched by BM25."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollout_farm.errors import ConfigError

_FORMAT = 1
_MOST_WORDS = 64
# These scripts put no spaces between words, so each of their characters is indexed as one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]")
_SCHEMA = f"""
    pragma user_version = {_FORMAT};
    create table passages (document text, number integer, text text);
    create virtual table words using fts5(text, content = '', tokenize = 'porter unicode61 remove_diacritics 2');
"""
_SEARCH = """
    select document, number, passages.text from words join passages on passages.rowid = words.rowid
    where words match ? order by rank, words.rowid limit ?
"""


@dataclass(frozen=True, slots=True)
class Passage:
    document: str
    number: int
    """Its position in its document, from 1."""
    text: str

    @property
    def id(self) -> str:
        return f"{self.document}#{self.number}"


def write_index(path: Path, passages: Iterable[Passage]) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        for each in passages:
            row = database.execute("insert into passages values (?, ?, ?)", (each.document, each.number, each.text))
            words = _spaced(f"{each.document}\n{each.text}")
            database.execute("insert into words (rowid, text) values (?, ?)", (row.lastrowid, words))


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """It takes no lock, so many nodes can share the file. Raises ConfigError if it is no index."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            if (found := database.execute("pragma user_version").fetchone()[0]) != _FORMAT:
                raise sqlite3.DatabaseError(f"its format is {found}, and this rollout-farm reads {_FORMAT}")
            yield database
    except sqlite3.Error as error:
        raise ConfigError(f"{path} cannot be read as the corpus.sqlite of `forge docs`: {error}") from None


def search(path: Path, query: str, limit: int) -> list[Passage]:
    """The best matches for any of the query's words. Nothing in it is syntax."""
    words = list(dict.fromkeys(re.findall(r'[^\s"\'\x00-\x1f\ud800-\udfff]+', _spaced(query))))[:_MOST_WORDS]
    with reading(path) as database:
        rows = database.execute(_SEARCH, (" OR ".join(f'"{word}"' for word in words) or '""', limit))
        return [Passage(*row) for row in rows]


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)
