"""Tells whether the maker of a sandbox is alive.

A maker holds a lock on a file of its own for life. The kernel lets go of it however the process ends, and unlike a
pid it is never reused and means the same in every pid namespace.
"""

import atexit
import fcntl
import os
import socket
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash

from rollout_farm.settings import cache_folder


def maker() -> str:
    """This process's identity, for labels and file names."""
    return _take(_folder(), os.getpid())


def node() -> str:
    """An id shared by all the processes whose leases this one can see."""
    return _scope(_folder())


def is_dead(maker: str) -> bool:
    """False also for a maker whose lease we cannot see: another user's, or another node's."""
    folder = _folder()
    if maker.partition("-")[0] != _scope(folder) or not maker.replace("-", "").isalnum():
        return False
    try:
        with (folder / maker).open("rb") as lease:
            fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        return True
    (folder / maker).unlink(missing_ok=True)
    return True


def _folder() -> Path:
    return cache_folder("leases")


def _scope(folder: Path) -> str:
    # Random, so that it changes when the cache is wiped: a missing lease then says nothing about its maker.
    link = folder / "scope"
    with suppress(FileExistsError):
        link.symlink_to(uuid.uuid4().hex)
    return xxhash.xxh3_64_hexdigest(f"{socket.gethostname()}:{link.readlink()}".encode())


@cache
def _take(folder: Path, pid: int) -> str:
    lease = folder / f"{_scope(folder)}-{pid}-{uuid.uuid4().hex[:12]}"
    fcntl.flock(os.open(lease, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
    atexit.register(lambda: lease.unlink(missing_ok=True) if os.getpid() == pid else None)
    return lease.name
