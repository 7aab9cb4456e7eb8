"""A task's files: their text, their digest, and the part of them that may enter a sandbox."""

import asyncio
import codecs
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from rollout_farm import text_files
from rollout_farm.errors import ConfigError
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.shielding import finish

_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE)
_LITTER = {".git", "__pycache__", ".DS_Store"}


def read_text(path: Path) -> str:
    try:
        return text_files.read_text(path)
    except OSError as error:
        raise ConfigError(f"{path} could not be read: {error.strerror}") from None


def read_instruction(path: Path, root: Path) -> str:
    """The text without a benchmark's canary comments, which are not meant for the agent."""
    _refuse_outside(path, root)
    if not (text := _CANARY.sub("", read_text(path))).strip():
        raise ConfigError(f"{path} is empty")
    return text


def content_digest(root: Path) -> str:
    """A digest of names and bytes. It leaves out location, times and modes, which differ from node to node."""
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(set(folders) - _LITTER)
        for name in sorted({*files, *folders} - _LITTER):
            path = Path(parent, name)
            if path.is_file() and path.resolve().is_relative_to(root.resolve()):
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest()
            elif path.is_symlink():
                content = os.fsencode(path.readlink())
            else:
                continue
            digest.update(os.fsencode(path.relative_to(root)) + b"\0" + content)
    return digest.hexdigest()


def selected(folder: Path, root: Path, rules: Sequence[tuple[Path, Any]] = ()) -> Iterator[Path]:
    """What is under `folder`, less what .harborignore files name. Links are followed, within the task `root`."""
    if not folder.is_dir():
        return
    _refuse_outside(folder, root)
    if any(folder.resolve() == parent.resolve() for parent in folder.parents):
        raise ConfigError(f"{folder} is a link to a folder that holds it")
    if (folder / ".harborignore").is_file():
        from pathspec import GitIgnoreSpec

        rules = [*rules, (folder, GitIgnoreSpec.from_lines(read_text(folder / ".harborignore").splitlines()))]
    for path in sorted(folder.iterdir()):
        slash = "/" if path.is_dir() else ""
        verdicts = [spec.check_file(f"{path.relative_to(base)}{slash}").include for base, spec in rules]
        if path.name in (".harborignore", "__pycache__") or next((v for v in verdicts[::-1] if v is not None), False):
            continue
        _refuse_outside(path, root)
        if not (path.is_file() or path.is_dir()):
            raise ConfigError(f"{path} is neither a file nor a folder")
        yield path
        yield from selected(path, root, rules)


def _refuse_outside(path: Path, root: Path) -> None:
    if not Path(os.path.realpath(path)).is_relative_to(root.resolve()):
        raise ConfigError(f"{path} is a link that leads out of its task; put a copy there")


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    folder = tempfile.mkdtemp(prefix="rollout-farm-harbor-")
    try:
        yield Path(folder)
    finally:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


async def upload(
    sandbox: Sandbox, folders: Sequence[Path], root: Path, destination: str, edit: Callable[[Path], None] | None = None
) -> None:
    """Later folders overlay earlier ones. `edit` may change the copy that is sent."""
    async with scratch_folder() as staged:
        await finish(asyncio.to_thread(_stage, folders, root, staged))
        if edit:
            await finish(asyncio.to_thread(edit, staged))
        await sandbox.upload(staged, destination)


def as_unix(script: bytes) -> bytes:
    """No shell runs a script as Windows saves it."""
    return script.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def _stage(folders: Sequence[Path], root: Path, staged: Path) -> None:
    for folder in folders:
        for path in selected(folder, root):
            target = staged / path.relative_to(folder)
            if path.is_dir():
                target.mkdir(exist_ok=True)
                continue
            script = str(path.relative_to(folder)) in ("test.sh", "solve.sh", "setup.sh")
            if script:
                target.write_bytes(as_unix(path.read_bytes()))
            else:
                shutil.copyfile(path, target)
            target.chmod(0o755 if script or path.stat().st_mode & 0o100 else 0o644)
