"""Takes what a task declares, and nothing else, from the agent's sandbox: for the run, and for a separate verifier."""

import asyncio
import posixpath
import shutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.shielding import finish
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.harbor.manifest import Artifact, Collect
from rollout_farm.tasksets.harbor.readiness import as_root, grading_failure, output_of

_CONVENTION = "/logs/artifacts"
_BYTES_TO_GRADE = 1 << 30
_BYTES_TO_KEEP = 64 << 20
"""Of one artifact. It is more than an attempt keeps, as `exclude` applies only to the copy."""
_SECONDS_TO_KEEP = 120
_EMPTY = 'mkdir -p "$1" && cd "$1" && rm -rf ./* ./.[!.]* ./..?* && chmod 777 .'


async def run_collect_hooks(sandbox: Sandbox, hooks: Sequence[Collect], log: list[str]) -> None:
    """Run the task's collect hooks. One that fails is only noted: the agent may have broken what it reads."""
    for hook in hooks:
        result = await sandbox.exec(hook.command, timeout=hook.timeout_sec, user=hook.user, service=hook.service)
        if result.exit_code:
            log.append(f"The collect hook {hook.command!r} failed: {output_of(result)[-2000:]}")


async def fetch(
    sandbox: Sandbox, declared: Sequence[Artifact], folder: Path, log: list[str], limit: int = _BYTES_TO_GRADE
) -> dict[str, Path]:
    """The copies in `folder`, by their paths in the sandbox."""
    copies = {}
    for index, (source, artifact) in enumerate(_by_source(sandbox, declared).items()):
        copy = folder / str(index)
        try:
            await sandbox.download(source, copy, service=artifact.service, limit=limit)
        except OSError as error:
            log.append(f"The artifact {source} was not collected: {error}")
            continue
        if copy.is_dir() and artifact.exclude:
            await asyncio.to_thread(_prune, copy, artifact.exclude)
        if copy.exists():
            copies[source] = copy
    return copies


async def fetch_and_keep(attempt: Attempt, declared: Sequence[Artifact], step: str, log: list[str]) -> None:
    """No verifier waits for these copies, so nothing that goes wrong here may reach the reward."""
    try:
        with TemporaryDirectory() as folder:
            async with asyncio.timeout(_SECONDS_TO_KEEP):
                copies = await fetch(attempt.sandbox, declared, Path(folder), log, _BYTES_TO_KEEP)
            await keep(attempt, declared, copies, step, log)
    except (Failure, OSError) as error:
        log.append(f"The artifacts were not kept: {str(error) or f'copying took over {_SECONDS_TO_KEEP} s'}")


async def keep(
    attempt: Attempt, declared: Sequence[Artifact], copies: dict[str, Path], step: str, log: list[str]
) -> None:
    """They get the names that they have in the `artifacts` folder of Harbor's own trial. Links are left out."""
    artifacts = _by_source(attempt.sandbox, declared)

    def read() -> None:
        # What is declared has the first claim on the room.
        for source, copy in sorted(copies.items(), key=lambda item: item[0] == _CONVENTION):
            top = Path(step, (artifacts[source].destination or source).lstrip("/"))
            for file in sorted(copy.rglob("*")) if copy.is_dir() else [copy]:
                if file.is_file() and not file.is_symlink():
                    with file.open("rb") as stream:
                        attempt.keep(str(top / file.relative_to(copy)), stream.read(_BYTES_TO_KEEP))

    try:
        await finish(asyncio.to_thread(read))
    except OSError as error:
        log.append(f"The artifacts were not kept: {error}")


async def deliver(sandbox: Sandbox, copies: dict[str, Path]) -> None:
    for destination, copy in sorted(copies.items()):
        # The agent chose whether it is a file or a folder, so whatever the image has there must give way.
        script = f'{{ [ -d "$1" ] || rm -f "$1"; }} && {_EMPTY}' if copy.is_dir() else 'rm -rf "$1"'
        await as_root(sandbox, script, grading_failure, destination)
        await sandbox.upload(copy, destination)


def _by_source(sandbox: Sandbox, declared: Sequence[Artifact]) -> dict[str, Artifact]:
    artifacts = {posixpath.join(sandbox.workdir, a.source).rstrip("/"): a for a in declared}
    return {_CONVENTION: Artifact(source=_CONVENTION)} | artifacts


def _prune(folder: Path, patterns: Sequence[str]) -> None:
    """As tar's --exclude does: a pattern may match from any folder down."""
    for path in sorted(folder.rglob("*"), reverse=True):
        parts = (".", *path.relative_to(folder).parts)
        if any(fnmatchcase("/".join(parts[at:]), p.rstrip("/")) for at in range(len(parts)) for p in patterns):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
