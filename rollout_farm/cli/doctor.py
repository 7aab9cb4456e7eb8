"""The `doctor` command."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import typer

from rollout_farm.cli.arguments import ConfigFile, Overrides
from rollout_farm.cli.running import run_async
from rollout_farm.config.source import read_source
from rollout_farm.errors import RunError, counted
from rollout_farm.terminal import say

if TYPE_CHECKING:
    from rollout_farm.doctor.findings import Finding

_NODES_NAMED = 3
_MARGIN = " " * 19


def doctor(config: ConfigFile, overrides: Overrides = None) -> None:
    """Rehearse a launch on the cluster, and say what would stop it."""
    from rollout_farm.cli.display import Display
    from rollout_farm.doctor.examination import Examination
    from rollout_farm.doctor.rehearsal import Interrupted

    source, is_whole = read_source(config, overrides or ()), False
    examination = Examination(source, display := Display())
    try:
        with display, suppress(Interrupted):
            run_async(examination.run())
            is_whole = True
    finally:
        _print(findings := examination.findings)
    if examination.kept:
        say(f"the rehearsal's runs and logs are in {examination.kept}")
    if not is_whole:
        raise RunError("stopped before every check was made")
    problems, skipped = (sum(each.kind == kind for each in findings) for kind in ("problem", "skipped"))
    say(f"{counted(problems, 'problem') if problems else 'no problem'}; {counted(skipped, 'check')} skipped")
    raise typer.Exit(1 if problems else 0)


def _print(findings: Sequence["Finding"]) -> None:
    for each in findings:
        more = f" and {len(each.nodes) - _NODES_NAMED} more" if each.nodes[_NODES_NAMED:] else ""
        where = f"on {', '.join(each.nodes[:_NODES_NAMED])}{more}: " if each.nodes else ""
        text = textwrap.indent(where + each.text + (f"\nfix: {each.fix}" if each.fix else ""), _MARGIN).lstrip()
        say(f"{each.kind.upper() if each.kind == 'problem' else each.kind:9}{each.check:10}{text}")
