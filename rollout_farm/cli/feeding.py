"""The command that offers a run to a trainer over HTTP."""

from contextlib import suppress
from typing import Annotated

import typer

from rollout_farm.cli.arguments import RunPath
from rollout_farm.terminal import say


def feed(
    run: RunPath,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 7879,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Another lets other machines in.")] = "127.0.0.1",
) -> None:
    """Let a trainer request, fetch and publish over HTTP."""
    import asyncio

    from rollout_farm.trainers.server import feeding

    async def serve() -> None:
        async with feeding(run, host, port) as url:
            say(f"{url} feeds {run}; Ctrl-C ends it")
            await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve())
