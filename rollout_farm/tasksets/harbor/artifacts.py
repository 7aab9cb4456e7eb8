"""Carries what a task declares, and nothing else, from the agent's sandbox to a separate verifier's."""

import asyncio
import posixpath
import shutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from rollout_farm.runtimes.base import Sandbox
from rollout_farm.tasksets.harbor.manifest import Artifact, Collect
from rollout_farm.tasksets.harbor.readiness import as_root, grading_failure, output_of

_EMPTY = 'mkdir -p "$1" && cd "$1" && rm -rf ./* ./.[!.]* ./..?* && chmod 777 .'


async def run_collect_hooks(sandbox: Sandbox, hooks: Sequence[Collect], log: list[str]) -> None:
    """Run the task's collect hooks. One that fails is only noted: the agent may have broken what it reads."""
    for hook in hooks:
        result = await sandbox.exec(hook.command, timeout=hook.timeout_sec, user=hook.user, service=hook.service)
        if result.exit_code:
            log.append(f"The collect hook {hook.command!r} failed: {output_of(result)[-2000:]}")


async def fetch(sandbox: Sandbox, declared: Sequence[Artifact], folder: Path, log: list[str]) -> dict[str, Path]:
    """The copies in `folder`, by their paths in the sandbox."""
    copies = {}
    artifacts = {posixpath.join(sandbox.workdir, a.source).rstrip("/"): a for a in declared}
    for index, (source, artifact) in enumerate(({"/logs/artifacts": Artifact(source="/")} | artifacts).items()):
        copy = folder / str(index)
        try:
            await sandbox.download(source, copy, service=artifact.service)
        except OSError as error:
            log.append(f"The artifact {source} was not collected: {error}")
            continue
        if copy.is_dir() and artifact.exclude:
            await asyncio.to_thread(_prune, copy, artifact.exclude)
        if copy.exists():
            copies[source] = copy
    return copies


async def deliver(sandbox: Sandbox, copies: dict[str, Path]) -> None:
    for destination, copy in sorted(copies.items()):
        # The agent chose whether it is a file or a folder, so whatever the image has there must give way.
        script = f'{{ [ -d "$1" ] || rm -f "$1"; }} && {_EMPTY}' if copy.is_dir() else 'rm -rf "$1"'
        await as_root(sandbox, script, grading_failure, destination)
        await sandbox.upload(copy, destination)


def _prune(folder: Path, patterns: Sequence[str]) -> None:
    """As tar's --exclude does: a pattern may match from any folder down."""
    for path in sorted(folder.rglob("*"), reverse=True):
        parts = (".", *path.relative_to(folder).parts)
        if any(fnmatchcase("/".join(parts[at:]), p.rstrip("/")) for at in range(len(parts)) for p in patterns):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
