"""The file system of a sandbox with no image: the node's programs and libraries, and nothing of the user's.

Only what is listed here is shown. Whatever the user keeps inside those folders is covered with an empty one.
"""

import os
import pwd
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from rollout_farm.runtimes.bubblewrap.layout import Layout
from rollout_farm.runtimes.container import HOSTNAME
from rollout_farm.runtimes.docker.images import Image
from rollout_farm.settings import Settings

IMAGE = Image.of("the node's system folders", {"WorkingDir": "/sandbox", "Env": ["LANG=C.UTF-8"]})

_TOP = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
_PREFIXES = (Path("/usr"), Path("/usr/local"))
_IN_PREFIX = "bin sbin lib lib32 lib64 libx32 libexec include share man local go cuda cuda-* *-linux-*"
# Not the settings of pip, npm, git or the shell, which often hold tokens.
_READ_ONLY = """
    etc/alternatives etc/ld.so.cache etc/ld.so.conf etc/ld.so.conf.d etc/os-release etc/debian_version etc/localtime
    etc/mime.types etc/protocols etc/services etc/terminfo etc/fonts etc/chromium.d etc/java-* etc/python3*
    etc/ssl/certs etc/ssl/cert.pem etc/ssl/ca-bundle.pem etc/ssl/openssl.cnf etc/ca-certificates/extracted
    etc/pki/ca-trust/extracted etc/pki/tls/cert.pem etc/pki/tls/certs/ca-bundle.crt etc/crypto-policies
    opt/google/chrome
"""
_FOLDERS = {"etc": 0o755, "home": 0o755, "root": 0o700, "run": 0o755, "tmp": 0o1777, "var": 0o755, "var/tmp": 0o1777}
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/tmp:/bin/sh\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hostname": f"{HOSTNAME}\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
}
_FOLDER_VARIABLES = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME", "HF_DATASETS_CACHE")


def show_system(layout: Layout, mounts: Sequence[Path], config_folder: Path, sections: Iterable[Settings]) -> None:
    """The files that `sections` name are covered, inside `mounts` too."""
    root = layout.folder("/")
    layout.folders |= {f"{root}/{name}": mode for name, mode in _FOLDERS.items()}
    layout.files |= {f"{root}/{name}": text for name, text in _FILES.items()}
    tops, extras, mount_points = _system()
    for top in tops:
        if top.is_symlink():
            layout.options += ["--symlink", str(top.readlink()), str(top)]
        elif any(top in point.parents for point in mount_points):  # An overlay would leave those mounts out.
            layout.read_only(top)
        else:
            layout.overlay(top, str(top))
    for extra in extras:
        layout.read_only(extra)
    layout.kernel_folders()

    named = _existing(path for section in sections for path in _paths_of(section))
    private = named | _existing([config_folder, layout.scratch.parent, *_users_folders()])
    entries = [entry for prefix in _PREFIXES if prefix.is_dir() for entry in prefix.iterdir()]
    standard = {entry for entry in entries if any(map(entry.match, _IN_PREFIX.split()))}
    # A config that lies in /usr/bin cannot take it away, nor can one that names /usr/bin/python3.
    private = {path for path in private - standard if not (path.parent.name == "bin" and path.is_file())}
    private |= {entry for entry in entries if entry not in standard and not entry.is_symlink()}
    for folder in (*tops, *extras):
        if folder in extras or not folder.is_symlink():
            _cover(layout, folder, private)
    for mount in mounts:
        layout.read_only(mount)
        _cover(layout, mount, named)


def _cover(layout: Layout, shown: Path, private: set[Path]) -> None:
    real = shown.resolve()
    inside = {path for path in private if path != real and path.is_relative_to(real)}
    for path in sorted(path for path in inside if inside.isdisjoint(path.parents)):
        (layout.folder if path.is_dir() else layout.file)(str(shown / path.relative_to(real)))


@cache
def _system() -> tuple[list[Path], list[Path], list[Path]]:
    """The paths of `_TOP` and of `_READ_ONLY` that this node has, and its mount points."""
    root = Path("/")
    tops = [root / name for name in _TOP if (root / name).exists()]
    extras = [path for pattern in _READ_ONLY.split() for path in root.glob(pattern) if os.access(path, os.R_OK)]
    mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return tops, extras, [Path(os.fsdecode(line.split()[4])) for line in mounts]


def _users_folders() -> Iterator[str]:
    yield from (".", sys.prefix, sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    yield from (os.environ[name] for name in _FOLDER_VARIABLES if name in os.environ)
    with suppress(KeyError):
        yield pwd.getpwuid(os.getuid()).pw_dir


def _paths_of(section: Settings) -> Iterator[str | Path]:
    """The paths of a config section: its code, what lies beside that, and each value that is a path."""

    def within(value: object) -> Iterator[str | Path]:
        if isinstance(value, Path) or (isinstance(value, str) and value.startswith("/")):
            yield value
        elif isinstance(value, Settings | Mapping):
            yield from within([item for key, item in dict(value).items() if key != "env"])
        elif isinstance(value, list | tuple):
            for item in value:
                yield from within(item)

    if code := getattr(sys.modules.get(type(section).__module__), "__file__", None):
        yield from (code, Path(code).parent)
    yield from within(section)


def _existing(paths: Iterable[str | Path]) -> set[Path]:
    found = set()
    for path in set(paths):
        with suppress(OSError, ValueError):
            found.add(Path(os.path.realpath(path, strict=True)))
    return found
