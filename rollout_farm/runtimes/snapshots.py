"""A sandbox's files, kept so that other sandboxes can start from them. A runtime that copies opens a `CopySpec`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import InstanceOf

from rollout_farm.runtimes.spec import SandboxSpec

SETTLE_SECONDS = 2
"""How long the processes of a command that has ended get to go."""

# Its first line counts the processes without this command's mark (see jobs.py). The first process and its subshell are
# two of them. The rest of its output is what no snapshot holds.
LEFT_OUT = r"""
PATH=/usr/bin:/bin:$PATH others=0
mark() { while read -r _ name _ mark _; do [ "$name" = resident ] && return; done <"$1/limits"; }
mark /proc/$$; own=$mark
for process in /proc/[0-9]*; do mark "$process" && [ "$mark" != "$own" ] && others=$((others + 1)); done 2>/dev/null
echo $((others - 2))
exec 2>&1
ls -ARL /dev/shm /dev/mqueue; ls -A /dev; ls -ln /etc/hosts /etc/hostname /etc/resolv.conf
cat /etc/hosts /etc/hostname /etc/resolv.conf /proc/sysvipc/*
"""


class NotCopyable(Exception):
    """A copy would lack something that the sandbox has. The message says what."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    files: Any
    """In the runtime's own form."""
    proxy_port: int
    """A copy's gateway takes the same port, since a set-up may have written `$http_proxy` into a file."""
    remove: Callable[[], Awaitable[None]]


class CopySpec(SandboxSpec):
    snapshot: InstanceOf[Snapshot]

    @classmethod
    def of(cls, spec: SandboxSpec, snapshot: Snapshot) -> "CopySpec":
        return cls.model_construct(**dict(spec), snapshot=snapshot)


def snapshot_of(spec: SandboxSpec) -> Snapshot | None:
    return spec.snapshot if isinstance(spec, CopySpec) else None
