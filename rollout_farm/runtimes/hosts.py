"""A sandbox's own /etc/hosts. A program that uses a proxy leaves the look-up of names to it, and so to our gateway."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

from rollout_farm.errors import Failure
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.policy import Address

MOST_BYTES = 1 << 20


class Hosts:
    def __init__(self, sandbox: Sandbox, descriptor: int | None) -> None:
        self._sandbox = sandbox
        self._descriptor = descriptor

    @classmethod
    @contextmanager
    def opened(cls, sandbox: Sandbox, process: Path | None) -> Iterator["Hosts"]:
        """`process` is the /proc folder of one of the sandbox's. Without it, each look-up costs a command."""
        with ExitStack() as stack:
            descriptor = None
            if process:
                # A link would lead to the node's files. The file is a mount, so nothing inside can replace it.
                with suppress(OSError):
                    folder = os.open(process / "root/etc", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
                    stack.callback(os.close, folder)
                    descriptor = os.open("hosts", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                    stack.callback(os.close, descriptor)
            hosts = cls(sandbox, descriptor)
            try:
                yield hosts
            finally:
                hosts._descriptor = None

    async def look_up(self, name: str) -> Address | None:
        """The name's first address as the file is now, with IPv4 preferred."""
        text, wanted, found = (await self._read()).decode("latin-1").lower(), name.rstrip("."), []
        for line in text.splitlines() if wanted in text else ():
            words = line.partition("#")[0].split()
            if wanted in words[1:]:
                with suppress(ValueError):
                    found.append(ip_address(words[0]))
        return min(found, key=lambda address: address.version, default=None)

    async def _read(self) -> bytes:
        try:
            if self._descriptor is not None:
                return os.pread(self._descriptor, MOST_BYTES, 0)
            return await self._sandbox.read_file("/etc/hosts", limit=MOST_BYTES)
        except (OSError, Failure):
            return b""
