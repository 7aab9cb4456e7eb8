"""What might become a task: a tree that lacks something, and the files that supply it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import xxhash

from rollout_farm.forge.code.history import History, Tree

_MOST_FILES = 5
_TEST_FOLDERS = {"test", "tests"}
_NOT_SOURCE_FOLDERS = {"bench", "benchmarks", "doc", "docs", "examples"}
_NOT_SOURCE = {"setup.py", "noxfile.py", "sitecustomize.py", "usercustomize.py"}
_TRAILER = re.compile(r"^[A-Za-z-]+-by:.*\n?", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Candidate:
    id: str
    commit: str
    request: str
    start: Tree
    answer: Tree


def is_test(name: str) -> bool:
    """Fixtures and the tests' data count."""
    path = PurePosixPath(name)
    by_name = path.match("test_*.py") or path.match("*_test.py") or path.name in ("conftest.py", "tests.py")
    return by_name or bool(_TEST_FOLDERS.intersection(path.parts[:-1]))


def is_source(name: str) -> bool:
    path = PurePosixPath(name)
    aside = path.name in _NOT_SOURCE or path.parts[0] in _NOT_SOURCE_FOLDERS
    return path.suffix == ".py" and name.isprintable() and not (aside or is_test(name))


def from_files(history: History, head: str, wanted: Callable[[str], bool], seed: int) -> Iterator[Candidate]:
    """The candidates come in an order that the seed fixes."""
    tree = history.tree(head)
    names = [name for name, blob in tree.items() if is_source(name) and wanted(name) and blob.size]
    for name in sorted(names, key=lambda name: xxhash.xxh3_64_intdigest(name.encode(), seed)):
        slug = re.sub(r"[^a-z0-9]+", "-", name.removesuffix(".py").lower())[-60:].strip("-")
        id = f"file-{slug}-{xxhash.xxh3_64_hexdigest(name.encode())[:6]}"
        start = {other: blob for other, blob in tree.items() if other != name}
        yield Candidate(id, head, f"The file `{name}` is missing. Write it.", start, {name: tree[name]})


def from_commits(
    history: History, head: str, wanted: Callable[[str], bool], drop: Callable[[str, str], None]
) -> Iterator[Candidate]:
    """Newest first. A task starts from the parent's tree, with the commit's tests and without its changelog."""
    for commit, parent in history.commits(head):
        id, written = f"commit-{commit[:12]}", history.written(parent, commit)
        sources = [name for name in written if is_source(name)]
        if not any(map(wanted, sources)):
            drop(id, "no_source_changed")
        elif not any(map(is_test, written)):
            drop(id, "no_test_changed")
        elif len(sources) > _MOST_FILES:
            drop(id, "too_large")
        else:
            before, after = history.tree(parent), history.tree(commit)
            start = {name: blob for name, blob in before.items() if not is_test(name)}
            start |= {name: blob for name, blob in after.items() if is_test(name)}
            message = _TRAILER.sub("", history.message(commit)).strip()
            request = "Make this change:\n\n" + "\n".join(f"> {line}".rstrip() for line in message.splitlines())
            yield Candidate(id, commit, request, start, {name: after[name] for name in sources if name in after})
