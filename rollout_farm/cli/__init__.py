"""The `rollout-farm` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import gc
import os
import sys

import typer

from rollout_farm.cli import (
    comparing,
    converting,
    doctor,
    feeding,
    forging,
    forking,
    judging,
    running,
    starting,
    status,
    steering,
    stored,
    trying,
    viewing,
)
from rollout_farm.errors import ConfigError, FarmError
from rollout_farm.terminal import printable

# At Python's 700, a fifth of a command's imports goes on looking for garbage that is not there.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

app = typer.Typer(
    help="Scored, token-exact agent rollouts on Ray, streamed into Arrow shards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("try")(trying.try_one)
app.command("eval")(running.evaluate)
for command in (
    *(running.generate, running.serve, feeding.feed, running.proxy, running.check, running.validate),
    *(doctor.doctor, comparing.eval_models, comparing.compare),
    *(steering.change, steering.pause, steering.resume, steering.drain, steering.roll_back),
    *(viewing.view, status.status, stored.audit, stored.export, stored.reshard, judging.rescore, judging.review),
    *(forking.fork, forking.shell),
    *(forging.forge, forging.optimize, starting.init, starting.schema, converting.convert, running.clean),
):
    app.command()(command)


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    ours = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    try:
        app(
            [*(argument for argument in sys.argv[1:ours] if argument != "@"), *sys.argv[ours:]],
            prog_name="rollout-farm",
        )
    except FarmError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
