"""Whether a failed call is sent again, and after how long.

An outage says nothing about the call, so it is waited out. Any other fault gets `model.retries` more tries.
"""

import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import aiohttp

from rollout_farm.errors import Failure

FIRST_BACKOFF = 0.5
OUTAGE_SECONDS = 600.0
"""The longest that an outage is waited out."""
OUTAGE_STATUSES = (408, 429, 502, 503, 504, 529)
_MAX_BACKOFF = 30.0
_QUIET_SECONDS = 120.0


class Unavailable(Failure):
    """The engine was down, busy or too slow until the call gave up. That says nothing about the call's text."""


class Outage:
    """How long an engine has been down. Its calls share one, so that each need not wait out a lasting outage anew."""

    def __init__(self) -> None:
        self.last_seen = -math.inf
        """When a call was last turned away or found nobody, by the monotonic clock."""
        self._began: float | None = None

    def note(self) -> float:
        """Record that a call has just met the outage. Returns the seconds since the outage began."""
        now = time.monotonic()
        if self._began is None or now - self.last_seen > _QUIET_SECONDS:
            self._began = now
        self.last_seen = now
        return now - self._began

    def end(self) -> None:
        self._began = None


@dataclass(slots=True)
class Tries:
    """Counts the failed tries of one call."""

    retries: int
    outage: Outage
    count: int = 0
    _faults: int = 0
    _waited: float = 0.0

    def failed(self, *, outage: bool, asked_wait: float | None = None) -> float | None:
        """The seconds to wait before the next try, or None if there is to be none."""
        self.count += 1
        wait = asked_wait or backoff(self.count)
        if not outage:
            self._faults += 1
            return wait if self._faults <= self.retries else None
        lasted = max(self.outage.note(), self._waited)
        self._waited += wait
        return wait if self.retries and lasted < OUTAGE_SECONDS else None


def worth_retrying(response: aiohttp.ClientResponse) -> bool:
    """Whether to retry an error that is the provider's own. A gateway may give one under status 200, 400 or 422."""
    if (advice := response.headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    return response.status >= 500 or response.status in (200, 400, 408, 409, 422, 429)


def backoff(tries: int) -> float:
    return min(_MAX_BACKOFF, FIRST_BACKOFF * 2.0 ** min(tries - 1, 16)) * random.uniform(0.75, 1.25)


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if 0 <= (wait := float(headers[name]) * unit) < math.inf:
                return wait
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
