"""Reads a git repository with plumbing commands alone, which run none of its hooks, filters or code."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PurePosixPath

from rollout_farm.errors import ConfigError

_SECONDS = 600
_BYTECODE = (".pyc", ".pyo")
_NEVER = {"..", ".git", "__pycache__", ".harborignore"}


@dataclass(frozen=True, slots=True)
class Blob:
    id: str
    size: int
    executable: bool


Tree = dict[str, Blob]


@dataclass(frozen=True, slots=True)
class History:
    folder: Path

    def commit(self, ref: str) -> str:
        return self._git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()

    def commits(self, head: str) -> list[list[str]]:
        """Each commit that has one parent, with that parent, newest first."""
        listed = self._git("rev-list", "--min-parents=1", "--max-parents=1", "--parents", head)
        return [line.split() for line in listed.decode().splitlines()]

    def message(self, commit: str) -> str:
        return self._git("cat-file", "commit", commit).partition(b"\n\n")[2].decode(errors="replace").strip()

    def written(self, parent: str, commit: str) -> list[str]:
        """The paths that a commit adds or changes."""
        listed = self._git("diff-tree", "-r", "-z", "--name-only", "--diff-filter=AM", parent, commit)
        return [os.fsdecode(path) for path in listed.split(b"\0") if path]

    def tree(self, commit: str) -> Tree:
        """A commit's plain files: no links, submodules or bytecode."""
        tree = {}
        for entry in filter(None, self._git("ls-tree", "-rlz", "--full-tree", commit).split(b"\0")):
            facts, _, name = os.fsdecode(entry).partition("\t")
            mode, _, id, size = facts.split()
            path = PurePosixPath(name)
            unwanted = path.is_absolute() or path.suffix in _BYTECODE or _NEVER.intersection(path.parts)
            if mode.startswith("100") and not unwanted:
                if not size.isdecimal():
                    raise ConfigError(f"forge.code.path: {self.folder} lacks the content of {name}; use a full clone")
                tree[name] = Blob(id, int(size), mode == "100755")
        return tree

    def contents(self, blobs: Iterable[Blob]) -> dict[Blob, bytes]:
        wanted = list(set(blobs))
        stream = BytesIO(self._git("cat-file", "--batch", stdin="".join(f"{blob.id}\n" for blob in wanted).encode()))
        found = {}
        for blob in wanted:
            stream.readline()
            found[blob] = stream.read(blob.size + 1)[:-1]
        return found

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        # With no protocol allowed, a partial clone cannot fetch what it lacks by a command in its own config.
        env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
        env |= {"GIT_ALLOW_PROTOCOL": "", "GIT_CEILING_DIRECTORIES": str(self.folder.resolve().parent)}
        command = ["git", "-c", "core.fsmonitor=false", "-C", str(self.folder), *arguments]
        try:
            done = subprocess.run(command, input=stdin, capture_output=True, env=env, timeout=_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ConfigError(f"forge.code needs git, which did not run: {error}") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()
            raise ConfigError(f"forge.code: git cannot read {arguments[-1]} in {self.folder}: {said:.400}")
        return done.stdout
