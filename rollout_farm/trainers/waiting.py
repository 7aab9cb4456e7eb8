"""A bounded wait that says what it is for."""

import logging
import time
from collections.abc import Iterator

from rollout_farm.errors import RunError

_REMINDER_SECONDS = 60
_log = logging.getLogger(__name__)


def waiting(what: str, timeout: float, poll: float) -> Iterator[None]:
    """Yields at once and then every `poll` seconds, until the caller leaves the loop or the time is up."""
    began, reminder = time.monotonic(), _REMINDER_SECONDS
    while True:
        yield
        waited = time.monotonic() - began
        if waited >= timeout:
            raise RunError(f"gave up waiting for {what} after {timeout:g} s; `timeout` sets that limit")
        if waited >= reminder:
            _log.warning("waiting for %s (%d s so far)", what, waited)
            reminder *= 2
        time.sleep(poll)
