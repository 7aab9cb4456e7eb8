"""Tells those outside the command how the run is going. None of them can hold it up or end it."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from rollout_farm.errors import describe
from rollout_farm.farm.report.progress import Progress, Reporter
from rollout_farm.farm.run_state import RunState

_SECONDS_BETWEEN_UPDATES = 2.0
_CLOSING_SECONDS = 60
_LINES_KEPT = 5


@dataclass(frozen=True, slots=True)
class StatusUpdate:
    """The run at one moment. The driver changes none of it afterwards, so any thread may read it."""

    status: dict[str, Any]
    summary: dict[str, Any]

    @property
    def last(self) -> bool:
        return bool(self.status["state"] != "running")


class StatusPublisher:
    """A `Reporter` that passes everything on, and issues an update every few seconds and at its end."""

    def __init__(self, reporter: Reporter, run_state: RunState, endless: bool) -> None:
        self.state = "failed"
        """What the last update will say."""
        self._reporter, self._run_state, self._endless = reporter, run_state, endless
        self._news: deque[str] = deque(maxlen=_LINES_KEPT)
        self._subscribers: list[_Subscriber] = []
        self._published_at = -_SECONDS_BETWEEN_UPDATES

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._publish(
            self._idle_progress(None), "failed" if error else self.state, describe(error)[:2000] if error else None
        )
        await asyncio.to_thread(self._join)

    def tell(self, name: str, receive: Callable[[StatusUpdate], None]) -> None:
        """`receive` is called on a thread of its own, and misses the updates that it is too slow for."""
        self._subscribers.append(_Subscriber(name, receive, self._reporter.say))

    @contextmanager
    def telling(self, name: str, receive: Callable[[StatusUpdate], None]) -> Iterator[None]:
        """Like `tell`, for a receiver that must not be called after the block."""
        self._subscribers.append(subscriber := _Subscriber(name, receive, self._reporter.say))
        try:
            yield
        finally:
            self._subscribers.remove(subscriber)
            subscriber.close(self._update(self._idle_progress(None), "stopped", None))

    def wait_for(self, what: str) -> None:
        """For the time before the driver reports."""
        self._publish(self._idle_progress(what))

    def say(self, news: str) -> None:
        self._news.append(news[:500])
        self._reporter.say(news)

    def show(self, progress: Progress) -> None:
        self._reporter.show(progress)
        if time.monotonic() - self._published_at >= _SECONDS_BETWEEN_UPDATES:
            self._published_at = time.monotonic()
            self._publish(progress)

    def _idle_progress(self, waiting_for: str | None) -> Progress:
        run_state, total = self._run_state, self._run_state.tally.total
        return Progress(
            planned=None if self._endless else total.planned,
            finished=sum(total.counts[status] for status in ("scored", "failed", "unscored")),
            failed=total.counts["failed"],
            mean_reward=total.mean,
            running=0,
            workers=0,
            proxies=0,
            steps=run_state.steps_written,
            version=run_state.version,
            waiting_for=waiting_for,
        )

    def _publish(self, progress: Progress, state: str = "running", error: str | None = None) -> None:
        update = self._update(progress, state, error)
        for subscriber in self._subscribers:
            subscriber.send(update)

    def _update(self, progress: Progress, state: str, error: str | None) -> StatusUpdate:
        status = {
            "state": state,
            "time": time.time(),
            "error": error,
            "progress": asdict(progress),
            "failed_attempts": dict(self._run_state.failed_attempts),
            "latest_failures": list(self._run_state.latest_failures),
            "news": list(self._news),
            **self._run_state.meter.as_dict(),
        }
        return StatusUpdate(status, self._run_state.summary())

    def _join(self) -> None:
        for subscriber in self._subscribers:
            subscriber.join()


class _Subscriber:
    def __init__(self, name: str, receive: Callable[[StatusUpdate], None], say: Callable[[str], None]) -> None:
        self._name, self._receive, self._say = name, receive, say
        self._newest: deque[StatusUpdate] = deque(maxlen=1)
        self._called = threading.Event()
        self._thread = threading.Thread(target=self._deliver, name=name, daemon=True)
        self._thread.start()

    def send(self, update: StatusUpdate) -> None:
        self._newest.append(update)
        self._called.set()

    def close(self, last: StatusUpdate) -> None:
        self.send(last)
        self.join()

    def join(self) -> None:
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            self._say(f"warning: {self._name} did not take the run's last figures in {_CLOSING_SECONDS} s")

    def _deliver(self) -> None:
        warned = ended = False
        while not ended:
            self._called.wait()
            self._called.clear()
            with suppress(IndexError):
                update = self._newest.pop()
                ended = update.last
                try:
                    self._receive(update)
                except Exception as error:
                    if not warned:
                        self._say(f"warning: cannot update {self._name}, and the run goes on: {describe(error):.400}")
                    warned = True
