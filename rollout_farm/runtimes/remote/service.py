"""All that a remote runtime asks of its service. Errors of the SDK leave these methods as Failure."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from ipaddress import ip_network
from pathlib import Path
from typing import Protocol

from rollout_farm.runtimes.base import Evidence
from rollout_farm.runtimes.channels import Sink
from rollout_farm.runtimes.remote.relay import Link
from rollout_farm.runtimes.spec import Network, SandboxSpec

TIMEOUT = 180
"""Seconds for one call, with the SDK's own retries."""
IDLE = ("/bin/sh", "-c", "while :; do sleep 3600; done")
"""Runs in place of the image's entrypoint."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxRequest:
    spec: SandboxSpec
    run: str
    network: Network
    labels: Mapping[str, str]
    files: Mapping[str, Path]
    """Files of the node's that the sandbox must have, by their paths there."""


class Machine(Protocol):
    """One sandbox, as its service sees it."""

    user: str | None
    """The image's user, if the service reports it."""

    async def start(self, argv: Sequence[str]) -> Link:
        """Run a command as root."""

    async def set_network(self, network: Network) -> None:
        """Apply a network policy, and return once it holds."""

    async def fault(self) -> Evidence | None:
        """Why the service has ended the sandbox. None if it has not, or if its first process may have been killed."""


class Service(Protocol):
    async def check(self) -> None:
        """Make a call that takes credentials."""

    def create(self, request: SandboxRequest) -> AbstractAsyncContextManager[Machine]:
        """A running sandbox, removed however the context ends."""

    def find(self, key: str, value: str) -> AsyncIterator[tuple[str, Mapping[str, str]]]:
        """The id and the labels of each sandbox with this label that has not ended."""

    async def remove(self, id: str) -> None:
        """Remove a sandbox. It is no error if it has ended."""


def names_and_ranges(network: Network) -> tuple[list[str], list[str]]:
    names, ranges = [], []
    for host in network.hosts:
        try:
            ranges.append(str(ip_network(host, strict=False)))
        except ValueError:
            names.append(host.lower().rstrip("."))
    return names, ranges


@dataclass(frozen=True, slots=True)
class SdkLink:
    """The `Link` of an SDK's process."""

    write: Sink
    stdout: AsyncIterable[bytes]
    stderr: AsyncIterable[bytes]

    async def pump(self, stdout: Sink, stderr: Sink) -> None:
        async def copy(source: AsyncIterable[bytes], sink: Sink) -> None:
            async for data in source:
                await sink(data)

        copies = [asyncio.create_task(copy(self.stdout, stdout)), asyncio.create_task(copy(self.stderr, stderr))]
        try:
            await asyncio.gather(*copies)
        finally:
            for task in copies:
                task.cancel()
            await asyncio.gather(*copies, return_exceptions=True)
