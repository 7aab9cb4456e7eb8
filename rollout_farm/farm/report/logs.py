"""A run's logs, as text files under `logs/`. No fault in writing them can end the run."""

import os
import re
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

from rollout_farm.config.config import Config
from rollout_farm.config.masking import masked
from rollout_farm.errors import StorageError
from rollout_farm.farm.report.progress import Progress, Reporter
from rollout_farm.store.folder import RunFolder

_FILE_BYTES = 1 << 20
_LATEST_FILES = 15
_LINE_CHARACTERS = 8000
_UPLOAD_SECONDS = 5
_CLOSING_SECONDS = 30
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Log:
    """Numbered files, of which the first and the latest are kept. Any thread may write.

    On a disk, a line is in its file at once. A bucket cannot append, so it is sent the open file every few seconds.
    """

    def __init__(self, folder: RunFolder, name: str, secrets: Iterable[str]) -> None:
        self._folder, self._stem = folder, f"logs/{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{name}"
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._number = self._size = 0
        self._text = bytearray()
        self._unsent: dict[int, bytearray | None] = {}
        """The log files still to upload, by number. None marks a file to delete."""
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._uploader = threading.Thread(target=self._upload, name="log", daemon=True)

    def __enter__(self) -> Self:
        if not self._folder.local:
            self._uploader.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        if not self._folder.local:
            self._uploader.join(_CLOSING_SECONDS)

    def write(self, text: str) -> None:
        text, now = _CONTROL.sub("", text), time.strftime("%m-%d %H:%M:%S", time.gmtime())
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        with self._lock:
            for line in text.splitlines():
                with suppress(OSError):
                    self._append(f"{now} {line[:_LINE_CHARACTERS]}\n".encode(errors="replace"))

    def _append(self, line: bytes) -> None:
        local = self._folder.local
        if self._size >= _FILE_BYTES:
            self._number, self._size, self._text = self._number + 1, 0, bytearray()
            if (old := self._number - _LATEST_FILES) > 0 and local:
                (local / self._path(old)).unlink(missing_ok=True)
            elif old > 0:
                self._unsent[old] = None
        if local:
            if not self._size:
                (local / "logs").mkdir(exist_ok=True)
            with (local / self._path(self._number)).open("ab") as file:
                file.write(line)
        else:
            self._text += line
            self._unsent[self._number] = self._text
        self._size += len(line)

    def _path(self, number: int) -> str:
        return f"{self._stem}.{number:04}.log"

    def _upload(self) -> None:
        last = False
        while not last:
            last = self._closed.wait(_UPLOAD_SECONDS)
            with self._lock:
                due, self._unsent = self._unsent, {}
            for number, text in due.items():
                try:
                    if text is None:
                        self._folder.delete(self._path(number))
                    else:
                        self._folder.put(self._path(number), bytes(text))
                except StorageError:
                    with self._lock:
                        self._unsent.setdefault(number, text)


class CommandLog:
    """A `Reporter` that keeps what it passes on, and the error that ends the command. `workers` is for the actors."""

    def __init__(self, reporter: Reporter, folder: RunFolder, secrets: set[str]) -> None:
        self._reporter = reporter
        self.own, self.workers = Log(folder, "driver", secrets), Log(folder, "workers", secrets)

    def __enter__(self) -> Self:
        self.own.__enter__().write(f"the driver is process {os.getpid()} on {os.uname().nodename}")
        self.workers.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, where: object) -> None:
        self.own.write("".join(traceback.format_exception(error)) if error else "the command has ended")
        self.own.__exit__()
        self.workers.__exit__()

    def say(self, news: str) -> None:
        self.own.write(news)
        self._reporter.say(news)

    def show(self, progress: Progress) -> None:
        self._reporter.show(progress)


def replica_log(folder: RunFolder, role: str, host: str, secrets: Iterable[str]) -> Log:
    """`host` tells it from the logs of the role's other replicas in processes with the same id."""
    return Log(folder, re.sub(r"[^\w.-]", "_", f"replica-{role}-{host}-{os.getpid()}"), secrets)


def secrets_of(config: Config, values: dict[str, Any]) -> set[str]:
    """What this node's environment and the config, whose raw `values` these are, hold that a log must not."""
    found = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    found += [value for taskset in (*config.tasksets, *config.held_out) for value in taskset.secrets().values()]
    lines = (line.strip() for value in (*found, *_configured(values, masked(values))) for line in value.splitlines())
    return {line for line in lines if len(line) >= _SHORTEST_SECRET}


def _configured(value: Any, stored: Any) -> Iterator[str]:
    """What run.json masks, and the variables that keys such as `api_key_env` name."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from [os.environ.get(str(item), "")] if key.endswith("_env") else _configured(item, stored[key])
    elif isinstance(value, list):
        for pair in zip(value, stored, strict=True):
            yield from _configured(*pair)
    elif isinstance(value, str) and value != stored:
        yield from (value, value.partition("=")[2])
