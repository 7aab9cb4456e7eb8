"""The command that shows a run in a browser."""

from contextlib import suppress
from typing import Annotated

import typer

from rollout_farm.cli.arguments import RunPath
from rollout_farm.terminal import say


def view(
    run: RunPath,
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="A second run, to compare task by task.", show_default=False)
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="By default 7878, or a free one if that is taken.")
    ] = None,
) -> None:
    """Show a finished or live run on a local web page."""
    import asyncio

    from rollout_farm.store.reader import open_run
    from rollout_farm.view.server import viewing

    runs = [open_run(path) for path in (run, other) if path is not None]

    async def serve() -> None:
        async with viewing(runs, port) as url:
            say(f"{url} shows {' and '.join(each.folder.uri for each in runs)}; Ctrl-C ends it")
            await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve())
