"""Live progress: a bar on a terminal, and plain lines in a log."""

import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollout_farm.errors import counted
from rollout_farm.farm.report.progress import Progress
from rollout_farm.terminal import printable

_LOG_SECONDS = 10
_UNCHANGED_LOG_SECONDS = 60


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._live = Live(console=self._console, transient=True) if self._console.is_terminal else None
        self._started = time.monotonic()
        self._logged: tuple[float, str] = (-_LOG_SECONDS, "")

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def say(self, news: str) -> None:
        self._console.print(printable(news))

    def show(self, progress: Progress) -> None:
        seconds, line = time.monotonic() - self._started, _line(progress)
        clock = f"{seconds // 3600:.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60 // 1:02.0f}"
        if self._live:
            row = Table.grid(padding=(0, 1))
            row.add_row(Text(clock), ProgressBar(progress.planned, progress.finished, width=20), Text(line))
            self._live.update(row)
        elif seconds - self._logged[0] >= (_UNCHANGED_LOG_SECONDS if line == self._logged[1] else _LOG_SECONDS):
            self._logged = (seconds, line)
            self._console.print(f"{clock} {line}")


def _line(progress: Progress) -> str:
    done, planned = progress.finished, progress.planned
    parts = [counted(done, "rollout") if planned is None else f"{done:,}/{counted(planned, 'rollout')}"]
    parts += [f"{progress.failed} failed"] if progress.failed else []
    parts += [] if progress.mean_reward is None else [f"reward {progress.mean_reward:.3f}"]
    parts += [f"{progress.running} running", counted(progress.workers, "worker")]
    parts += [counted(progress.proxies, "proxy", "proxies")]
    parts += [counted(progress.steps, "step")] if progress.steps else []
    parts += [f"version {progress.version}"] if progress.version else []
    parts += [f"waiting for {progress.waiting_for}"] if progress.waiting_for else []
    return ", ".join(parts)
