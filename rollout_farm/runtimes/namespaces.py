"""Gets sockets that belong to a sandbox's network, with no program in its image."""

import os
import socket
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from rollout_farm.errors import Failure
from rollout_farm.runtimes.channels import output_of, script

TIMEOUT = 120


async def receive_sockets(send: Callable[[Path], Awaitable[str]]) -> list[socket.socket]:
    """`send` runs `scripts/sockets.py` for a mailbox, and returns what it printed."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mailbox:
        # Open to all, inside a private folder: a container's user may not be ours on the node.
        path = Path(folder, "open/mailbox")
        path.parent.mkdir()
        mailbox.bind(str(path))
        path.parent.chmod(0o755)
        path.chmod(0o666)
        mailbox.setblocking(False)
        error_output = await send(path)
        try:
            descriptors = socket.recv_fds(mailbox, 1, 16)[1]
        except BlockingIOError:
            raise Failure("sandbox", f"cannot listen in the sandbox's network: {error_output.strip()}") from None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return [socket.socket(fileno=descriptor) for descriptor in descriptors]


async def sockets_of(process: int) -> list[socket.socket]:
    """`process` is an open /proc folder. It takes root, or to be the user who made the namespace."""

    async def send(mailbox: Path) -> str:
        return await output_of([*script("sockets.py"), str(mailbox), str(process)], TIMEOUT, [process])

    return await receive_sockets(send)
