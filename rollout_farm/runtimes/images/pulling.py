"""Tries an image's sources in turn, and decides what their refusals mean.

a rate limit                    is waited out, by every worker of the node
a wrong password                stops the run
no such image, or no access     is the task's fault
anything else                   is ours, and another attempt may work
"""

import asyncio
import logging
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import xxhash

from rollout_farm.errors import BadImage, Failure
from rollout_farm.runtimes.images.registries import Login, Registries, Source, login_for
from rollout_farm.settings import cache_folder

T = TypeVar("T")
Copy = Callable[[Source, Login | None], str | None]
"""Pulls from one source, and gives the engine's error if there is one."""
_Answer = Literal["limited", "refused", "missing", "unreachable", "broken"]

PULL_TIMEOUT = 3600
PATIENCE = 7 * 3600
"""The longest wait for a rate limit to end. Docker Hub counts pulls over six hours."""
_LONGEST_GUESS, _LONGEST_PAUSE = 120, 3600
# Engines pass on a registry's error only as text. The first that matches holds.
_WORDS: dict[_Answer, str] = {
    "limited": r"toomanyrequests|too many requests|rate exceeded|rate limit",
    "unreachable": r"dial tcp|client\.timeout exceeded",
    "refused": r"unauthorized|(?<!permission )denied|denied:|forbidden|no basic auth|invalid username",
    "missing": r"(manifest|name) unknown|(?<!file )not found|no matching manifest|no image found|invalid reference",
}

_log = logging.getLogger(__name__)


class RateLimited(Failure):
    seconds = 1.0
    """Until a source may be asked again."""


async def patiently(work: Callable[[], Awaitable[T]]) -> T:
    """Repeat `work` until no rate limit is in its way."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return await work()
        except RateLimited as limited:
            if time.monotonic() > deadline:
                raise Failure("image", f"after {PATIENCE // 3600} hours of waiting, {limited.message}") from None
            await asyncio.sleep(limited.seconds)


def pull(name: str, sources: Sequence[Source], registries: Registries, copy: Copy) -> None:
    answers: list[_Answer] = []
    problems, waits = [], []
    for source in sources:
        host = source.reference.host
        login = None if source.is_anonymous else login_for(host, registries)
        pause, who = _Pause(host, login), f"as {login.username!r}" if login else "without a login"
        if pause.left > 0:
            problem = "toomanyrequests"
        elif (problem := copy(source, login) or "") == "":
            pause.forget()
            return
        answers.append(_meaning(problem, source))
        problem = problem.replace(login.password, "<password>") if login else problem
        if answers[-1] == "limited":
            if pause.left <= 0:
                from rollout_farm.runtimes.images.asking import retry_after

                pause.begin(retry_after(source.reference, login))
                _log.warning("%s limits pulls %s, so this node leaves it alone for %.0f s", host, who, pause.left)
            waits.append(pause.left)
            problem = f"it has reached its rate limit, and is asked again in {math.ceil(pause.left)} s"
        elif answers[-1] == "refused" and login:
            check_login(host, login)
        problems.append(f"{host}, {who}: {problem}")
    raise _failure(f"cannot pull {name} from {'; nor from '.join(problems)}", answers, waits)


def check_login(host: str, login: Login) -> None:
    """A registry may refuse an image because it has none of that name, so the login is tried by itself."""
    from rollout_farm.runtimes.images.asking import refuses

    if refuses(host, login):
        message = f"the registry {host} refuses the password of {login.username!r} from {login.origin}"
        raise Failure("account", f"{message}. Give it one that is right and has not expired", retry=False)


def _meaning(problem: str, source: Source) -> _Answer:
    reference = source.reference
    # Not to be misled by an image that is called `access-denied`.
    words = [word for word in problem.lower().split() if "/" not in word or reference.path.split("/")[-1] not in word]
    text = " ".join(word for word in words if word != reference.version[1:].lower())
    return next((answer for answer, pattern in _WORDS.items() if re.search(pattern, text)), "broken")


def _failure(message: str, answers: list[_Answer], waits: list[float]) -> Failure:
    # Where nodes can reach only a mirror, its word counts.
    if answers[-1] == "missing" or (answers[-1] == "unreachable" and set(answers[:-1]) == {"missing"}):
        return BadImage("image", f"{message}. Check the name, or give another in runtime.images", retry=False)
    if waits:
        limited = RateLimited("image", f"{message}. A login or a mirror in runtime.registries raises the limit")
        limited.seconds = max(min(waits), 0)
        return limited
    if set(answers) <= {"missing", "refused"}:
        remedy = "Either there is no such image, or it takes a login that may read it: see runtime.registries"
        return BadImage("image", f"{message}. {remedy}", retry=False)
    return Failure("image", message)


class _Pause:
    """A file whose time is the pause's end, and whose size is its length in seconds."""

    def __init__(self, host: str, login: Login | None) -> None:
        key = f"{os.uname().nodename} {host} {login and login.username}"
        self._file: Path = cache_folder("locks") / f"{xxhash.xxh3_128_hexdigest(key.encode())}.pause"

    @property
    def left(self) -> float:
        with suppress(FileNotFoundError):
            return self._file.stat().st_mtime - time.time()
        return 0

    def begin(self, asked: float | None) -> None:
        """Where the registry does not say how long, each pause is twice as long as the one before."""
        with self._file.open("ab") as file:
            seconds = min(2 * file.tell(), _LONGEST_GUESS) if asked is None else min(asked, _LONGEST_PAUSE)
            file.truncate(seconds := max(math.ceil(seconds), 1))
            os.utime(file.fileno(), (time.time() + seconds,) * 2)

    def forget(self) -> None:
        if self.left <= 0:
            self._file.unlink(missing_ok=True)
