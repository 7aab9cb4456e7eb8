"""Finds task folders: on disk, in a git repository, through a registry, or on Harbor's hub."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
from filelock import FileLock

from rollout_farm.errors import ConfigError, describe
from rollout_farm.settings import Settings, cache_folder
from rollout_farm.tasksets.harbor import hub
from rollout_farm.tasksets.harbor.files import read_text

PUBLIC_REGISTRY = "https://raw.githubusercontent.com/laude-institute/harbor/main/registry.json"
_GIT_SECONDS = 1800
_MAX_REGISTRY = 256 << 20


class Origin(Settings):
    """Where any node finds a task: a package of the hub, `path` in a commit, or else under the taskset's own folder."""

    path: str
    git: str | None = None
    commit: str | None = None
    package: str | None = None

    def folder(self, base: Path) -> Path:
        if self.package:
            return hub.download(self.package)
        if self.git is None:
            return base / self.path
        root = checkout(self.git, self.commit or "HEAD")
        if not (root / self.path).resolve().is_relative_to(root.resolve()):
            raise ConfigError(f"the path {self.path!r} leads out of {self.git}")
        return root / self.path


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    origin: Origin | None
    """None for a task of the hub that we may not see."""


def hub_entries(dataset: str) -> Iterator[Entry]:
    for name, package in hub.list_dataset(dataset).items():
        yield Entry(name, Origin(path=".", package=package) if package else None)


def folder_entries(origin: Origin, base: Path) -> Iterator[Entry]:
    """The task that is there, or those in its folders, or those in `tasks/`."""
    folder = origin.folder(base)
    if not folder.is_dir():
        where = f"{origin.path!r} in {origin.git}" if origin.git else folder
        raise ConfigError(f"{where} is not a folder; name a task's folder, or a folder of tasks")
    if _is_task(folder):
        whole_repository = origin.git and origin.path == "."
        yield Entry(PurePosixPath(origin.git or "").stem if whole_repository else folder.resolve().name, origin)
        return
    for parent in (folder, folder / "tasks"):
        if tasks := [child for child in sorted(parent.glob("*")) if _is_task(child)]:
            for task in tasks:
                path = PurePosixPath(origin.path, task.relative_to(folder))
                yield Entry(task.name, origin.model_copy(update={"path": str(path)}))
            return
    raise ConfigError(f"there is no task.toml in {folder}, in its folders or under tasks/")


def _is_task(folder: Path) -> bool:
    """One that lacks its task.toml is still a task, so that it is reported and not passed over."""
    return (folder / "task.toml").exists() or (folder / "instruction.md").exists()


def registry_entries(dataset: str, registry: str, home: Origin | None) -> Iterator[Entry]:
    """`home` is the registry's own folder, where tasks with no `git_url` lie; None for one on the web."""
    name, _, version = dataset.partition("@")
    try:
        listed = json.loads(read_text(Path(registry)) if home else _download(registry))
        versions = {str(item["version"]): item["tasks"] for item in listed if item["name"] == name}
        if not versions or (version and version not in versions):
            offered = [f"{name}@{v}" for v in versions] or sorted({item["name"] for item in listed})
            raise ConfigError(f"{registry} has no dataset {dataset!r}; it has {', '.join(offered):.500}")
        version = version or ("head" if "head" in versions else max(versions, key=_version_order))
        entries = [_entry(task, registry, home) for task in versions[version]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"{registry} is not a list of datasets with a name, a version and tasks: {describe(error):.200}"
        ) from None
    yield from entries


def _entry(task: dict[str, Any], registry: str, home: Origin | None) -> Entry:
    if url := task.get("git_url"):
        return Entry(task["name"], Origin(path=task["path"], git=url, commit=task.get("git_commit_id") or "HEAD"))
    if home is None:
        raise ConfigError(f"{registry}: the task {task['name']!r} has no git_url")
    return Entry(task["name"], home.model_copy(update={"path": str(PurePosixPath(home.path, task["path"]))}))


def _version_order(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"[0-9]+", version)]


@cache
def _download(url: str) -> bytes:
    import httpx

    body = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response:
            for chunk in response.raise_for_status().iter_bytes():
                body += chunk
                if len(body) > _MAX_REGISTRY:
                    raise ConfigError(f"the registry {url} is larger than {_MAX_REGISTRY} bytes")
    except httpx.HTTPError as error:
        reason = describe(error).splitlines()[0]
        raise ConfigError(f"the registry {url} could not be read ({reason}); set `registry` to a copy") from None
    return bytes(body)


@cache
def checkout(url: str, ref: str) -> Path:
    """This node's copy of a commit, in a folder named by its id. A branch is looked up once per process."""
    home = cache_folder("harbor") / xxhash.xxh3_64_hexdigest(url.encode())
    if re.fullmatch(r"[0-9a-f]{40}", ref) and (home / ref).is_dir():
        return home / ref
    home.mkdir(exist_ok=True)

    def git(*args: str) -> str:
        # A registry is someone else's file, and other transports can run commands.
        env = {**os.environ, "GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh"}
        command = ["git", "--git-dir", str(home / "git"), "-c", "core.autocrlf=false", *args]
        done = subprocess.run(command, env=env, cwd=home, capture_output=True, text=True, timeout=_GIT_SECONDS)
        if done.returncode:
            raise ConfigError(f"{ref!r} could not be fetched from {url}: {' '.join(done.stderr.split()):.300}")
        return done.stdout.strip()

    try:
        with FileLock(home / "lock", timeout=2 * _GIT_SECONDS):
            git("init", "--bare")
            try:
                git("fetch", "--depth=1", "--", url, ref)
                commit = git("rev-parse", "FETCH_HEAD^{commit}")
            except ConfigError:
                if not re.fullmatch(r"[0-9a-f]{4,40}", ref):
                    raise
                # No server looks up a shortened id, and some give only what a branch points at.
                git("fetch", "--depth=2147483647", "--", url, "+refs/heads/*:refs/heads/*")
                commit = git("rev-parse", "--verify", f"{ref}^{{commit}}")
            if not (home / commit).is_dir():
                shutil.rmtree(home / "partial", ignore_errors=True)
                (home / "partial").mkdir()
                git("--work-tree", str(home / "partial"), "checkout", "--force", commit, "--", ":/")
                (home / "partial").rename(home / commit)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"{url} could not be fetched with git: {describe(error)}") from error
    return home / commit
