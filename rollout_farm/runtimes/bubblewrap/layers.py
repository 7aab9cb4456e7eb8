"""Unpacks an image archive, of `docker save` or in the OCI layout, into a root folder.

`tarfile.extractall` has no mode for this: an image's absolute links must work, and must lead into the root.
Images that begin with the same large layers share their files, as hard links.
"""

import hashlib
import json
import os
import shutil
import subprocess
import tarfile
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from rollout_farm.runtimes.docker.buildkit import architecture
from rollout_farm.runtimes.images.cache import kept_blocking

LARGE_LAYER = 32 << 20
BASES_USED = "bases.txt"
"""Beside a root, the names of the bases that it shares files with."""
_NOT_LINKED = ("etc", "var")
"""cron and mail servers distrust a file of theirs that has a second name."""
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


def unpack_image(archive: Path, root: Path, bases: Path | None = None) -> dict[str, Any]:
    """Returns the image's settings: user, workdir and environment. `bases` keeps the root after each large layer."""
    with tarfile.open(archive) as tar, ExitStack() as in_use:

        def member(name: str) -> IO[bytes]:
            file = tar.extractfile(names[name])
            if file is None:
                raise ValueError(f"{name} is not a file")
            return file

        names = {os.path.normpath(entry.name): entry for entry in tar}
        if "manifest.json" in names:
            manifest = json.load(member("manifest.json"))[0]
            config, layers = manifest["Config"], manifest["Layers"]
        elif "index.json" in names:
            manifest = json.load(member("index.json"))
            while "manifests" in manifest:
                manifest = json.load(member(_blob(next(filter(_suits_node, manifest["manifests"]), {}))))
            config, layers = _blob(manifest["config"]), list(map(_blob, manifest["layers"]))
        else:
            raise ValueError("it has neither manifest.json nor index.json")
        root.mkdir(0o755)
        chain, kept = hashlib.sha256(), {}  # Of the content, since an image's own digests may lie.
        for count, layer in enumerate(layers, 1) if bases else ():
            chain.update(hashlib.file_digest(member(layer), "sha256").digest())  # type: ignore[call-overload]
            if bases and member(layer).seek(0, os.SEEK_END) >= LARGE_LAYER:
                kept[count] = bases / chain.hexdigest()
                in_use.enter_context(kept_blocking(kept[count].name))
        if kept:
            root.with_name(BASES_USED).write_text("\n".join(base.name for base in kept.values()))
        if done := max((count for count, base in kept.items() if base.is_dir()), default=0):
            _clone(kept[done], root)
        for count, layer in enumerate(layers[done:], done + 1):
            with tarfile.open(fileobj=member(layer)) as content:
                _apply(content, root)
            if count in kept:
                (copy := root.with_name(f"base-{count}")).mkdir()
                _clone(root, copy)
                with suppress(OSError):  # Another worker was first.
                    copy.rename(kept[count])
                shutil.rmtree(copy, ignore_errors=True)
        return json.load(member(config)).get("config") or {}


def _clone(source: Path, target: Path) -> None:
    """A later layer replaces a file and never writes into it, so `source` stays as it is."""
    for path in source.absolute().iterdir():
        for options in ("-a",) if path.name in _NOT_LINKED else ("-al", "-a"):  # A file can have only so many links.
            done = subprocess.run(["cp", options, path, target.absolute()], capture_output=True, errors="replace")
            if not done.returncode:
                break
            _remove(target / path.name)
        else:
            raise OSError(done.stderr.strip()[-500:])


def _blob(descriptor: dict[str, Any]) -> str:
    return "blobs/" + str(descriptor["digest"]).replace(":", "/")


def _suits_node(descriptor: dict[str, Any]) -> bool:
    return bool(descriptor.get("platform", {}).get("architecture", architecture()) == architecture())


def _apply(layer: tarfile.TarFile, root: Path) -> None:
    # Whiteouts hide only what lower layers made, so they go first.
    entries = [entry for entry in layer if PurePosixPath(entry.name).name not in ("", "..")]
    for entry in entries:
        if (name := PurePosixPath(entry.name).name).startswith(_WHITEOUT) and name[4:] not in ("", ".", ".."):
            folder = _locate(entry.name, root).parent
            for path in folder.glob("*") if name == _OPAQUE else [folder / name.removeprefix(_WHITEOUT)]:
                _remove(path)
    for entry in entries:
        if not PurePosixPath(entry.name).name.startswith(_WHITEOUT) and not entry.isdev():
            _write(layer, entry, root)


def _write(layer: tarfile.TarFile, entry: tarfile.TarInfo, root: Path) -> None:
    path = _locate(entry.name, root)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (entry.isdir() and path.is_dir() and not path.is_symlink()):
        _remove(path)
    if entry.islnk():
        os.link(_locate(entry.linkname, root), path, follow_symlinks=False)
        return
    if entry.issym():
        path.symlink_to(entry.linkname)
    elif entry.isdir():
        path.mkdir(exist_ok=True)
    elif content := layer.extractfile(entry):
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
    if os.geteuid() == 0:
        os.lchown(path, entry.uid, entry.gid)
    if not entry.issym():
        # Setuid bits only where a sandbox honours them. The folder around the root is closed to the node's users.
        path.chmod(entry.mode & (0o1777 if os.geteuid() else 0o7777) | (0o700 if entry.isdir() else 0))
    os.utime(path, (entry.mtime, entry.mtime), follow_symlinks=False)


def _locate(name: str, root: Path) -> Path:
    """Where `name` is when `root` is the root. Links are followed in all but its last part."""
    *pending, last = PurePosixPath("/", name).parts
    folder, links = root, 0
    while pending:
        part = pending.pop(0)
        if part.startswith("/"):
            folder = root
        elif part == "..":
            folder = root if folder == root else folder.parent
        elif (folder / part).is_symlink():
            if (links := links + 1) > 40:
                raise ValueError(f"{name} leads through a circle of links")
            pending[:0] = (folder / part).readlink().parts
        else:
            folder /= part
    if last == ".." or last.startswith("/"):
        raise ValueError(f"{name!r} names no file")
    return folder / last


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
