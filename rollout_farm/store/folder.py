"""The place where a run lives: a folder, S3 or GCS. A file there is whole and durable, or absent.

Every method blocks, and raises `StorageError` for any fault. Paths are relative to the run, with forward slashes.
"""

import io
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rollout_farm.errors import ConfigError, StorageError

if TYPE_CHECKING:
    import pyarrow as pa
    from obstore.store import ObjectStore, RetryConfig

_RETRIES: "RetryConfig" = {
    "max_retries": 8,
    "retry_timeout": timedelta(seconds=120),
    "backoff": {"init_backoff": timedelta(milliseconds=200), "max_backoff": timedelta(seconds=10), "base": 2},
}
RANGE_BYTES = 256 * 1024
"""The least that is worth a request to an object store."""


class RunFolder:
    def __init__(self, uri: str | os.PathLike[str], anchor: str | None = None) -> None:
        self.anchor = anchor
        """A file without which nothing is written, so that a folder that was deleted or replaced is left alone."""
        self.commits = 0
        """How many are known to have been made. The journal counts them, and the lease records that."""
        self.appended = False
        """Whether a commit has been made through this object."""
        self.unreadable: set[str] = set()
        """Files of checkpoints that could not be read. Readers pass over them, and a driver writes them again."""
        uri = os.fspath(uri).removeprefix("file://")
        scheme, separator, rest = uri.partition("://")
        if not uri or (separator and (scheme not in ("s3", "gs") or not rest.partition("/")[0])):
            raise ConfigError(f"{uri!r} cannot hold a run: give a folder, s3://BUCKET/PATH or gs://BUCKET/PATH")
        try:
            self.local: Path | None = None if separator else Path(uri).expanduser().absolute()
        except RuntimeError:
            raise ConfigError(f"{uri!r} starts with nobody's home folder; did you mean '~/'?") from None
        self.uri: str = str(self.local or uri.rstrip("/"))

    def __repr__(self) -> str:
        return f"RunFolder({self.uri!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Each process finds its own credentials, so none travel in a Ray call.
        return RunFolder, (self.uri, self.anchor)

    def check(self) -> None:
        """Raises if the folder has been deleted or replaced. Every write begins with this."""
        if self.anchor and not self.has(self.anchor):
            raise StorageError(
                f"{self.uri} was deleted or replaced while in use ({self.anchor} is gone), so nothing more is written"
            )

    def has(self, path: str) -> bool:
        with self._as_storage_error("read", path), suppress(FileNotFoundError):
            return bool((self.local / path).stat() if self.local else self._bucket.head(path))
        return False

    def put(self, path: str, data: bytes) -> None:
        with self._as_storage_error("write", path):
            if self.local:
                with self._staged(self.local, path, replace=True) as file:
                    file.write(data)
            else:
                self.check()
                self._bucket.put(path, data)

    def appender(self, path: str) -> "Appender":
        """Only in a folder. Unlike any other write, it may leave the file's end torn."""
        assert self.local is not None
        with self._as_storage_error("write", path):
            return Appender(self, path, io.FileIO(self.local / path, "a"))

    def create(self, path: str, data: bytes) -> bool:
        """Write `path` only if it is absent. Of several callers at once, at most one gets True."""
        from obstore.exceptions import AlreadyExistsError

        with self._as_storage_error("write", path):
            try:
                if self.local:
                    with self._staged(self.local, path, replace=False) as file:
                        file.write(data)
                else:
                    self.check()
                    self._bucket.put(path, data, mode="create", use_multipart=False)
            except (_AlreadyExists, AlreadyExistsError):
                return False
        return True

    @contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        """Like `put`, for more than fits in memory. The file appears when the block ends without an error."""
        with self._as_storage_error("write", path):
            if self.local:
                with self._staged(self.local, path, replace=True) as file:
                    yield file
            else:
                with tempfile.TemporaryFile() as file:
                    yield file
                    file.seek(0)
                    self.check()
                    self._bucket.put(path, file)

    def get(self, path: str) -> bytes | None:
        with self._as_storage_error("read", path), suppress(FileNotFoundError):
            if not self.local:
                return bytes(self._bucket.get(path).bytes())
            with io.FileIO(f"{self.uri}/{path}") as file:
                return file.read()
        return None

    def content(self, path: str, sparse: bool = False) -> "pa.Buffer | Ranges | None":
        """Mapped into memory if on disk. With `sparse`, only the slices that are taken are downloaded."""
        import pyarrow as pa

        with self._as_storage_error("read", path), suppress(FileNotFoundError):
            if self.local:
                with pa.memory_map(f"{self.uri}/{path}") as file:
                    return file.read_buffer()
            return Ranges(self, path) if sparse else pa.py_buffer(self._bucket.get(path).bytes())
        return None

    def move(self, path: str, to: str) -> None:
        """In an object store it is a copy and then a deletion, without a download."""
        self.check()
        with self._as_storage_error("move", path):
            if self.local:
                _make_folder((self.local / to).parent, never=self.local)
                (self.local / path).replace(self.local / to)
            else:
                self._bucket.rename(path, to)

    def delete(self, path: str) -> None:
        self.check()
        with self._as_storage_error("delete", path), suppress(FileNotFoundError):
            if self.local:
                (self.local / path).unlink()
            else:
                self._bucket.delete(path)

    def list(self, prefix: str = "", after: str = "") -> list[str]:
        """The sorted paths of all files in or below the folder `prefix`, or only those that sort after `after`."""
        prefix = prefix.strip("/")
        with self._as_storage_error("list", prefix):
            if not self.local:
                pages = self._bucket.list(prefix or None, offset=after or None)
                return sorted(entry["path"] for page in pages for entry in page)
            paths = (
                f"{parent}/{name}".removeprefix(self.uri).lstrip("/")
                for parent, _, names in os.walk(self.local / prefix, onerror=_raise_unless_missing)
                for name in names
                if not name.endswith(".partial")
            )
            return sorted(path for path in paths if path > after)

    def _staged(self, root: Path, path: str, replace: bool) -> AbstractContextManager[IO[bytes]]:
        self.check()
        _make_folder((root / path).parent, never=root if self.anchor else None)
        return _staged(root / path, replace)

    @cached_property
    def _bucket(self) -> "ObjectStore":
        from obstore.store import from_url

        # Plain HTTP is only ever used where AWS_ENDPOINT_URL asks for it, as with the AWS tools.
        return from_url(self.uri, retry_config=_RETRIES, client_options={"timeout": "300s", "allow_http": True})

    @contextmanager
    def _as_storage_error(self, action: str, path: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (OSError, BaseError) as error:
            # After its first paragraph, an error of obstore's is a dump of Rust structures.
            reason = getattr(error, "strerror", None) or " ".join(str(error).partition("\n\nDebug")[0].split())
            raise StorageError(f"cannot {action} {self.uri}/{path}: {reason:.600}") from error


class Appender:
    def __init__(self, folder: RunFolder, path: str, file: io.FileIO) -> None:
        self._folder, self._path, self._file = folder, path, file

    def write(self, data: bytes) -> None:
        """It does not wait for the disk. The data outlives this process at once, and the machine after `sync`."""
        with self._folder._as_storage_error("write", self._path):
            while data:
                data = data[self._file.write(data) :]

    def sync(self) -> None:
        self._folder.check()
        with self._folder._as_storage_error("write", self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # Only `sync` promises anything.
            self._file.close()


class _AlreadyExists(Exception):
    """Not a FileExistsError, which is also what a file in a folder's place raises."""


@contextmanager
def _staged(target: Path, replace: bool) -> Iterator[IO[bytes]]:
    # obstore's own store for folders does not promise that a file outlives a power cut.
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(target)
        else:
            try:
                target.hardlink_to(partial)
            except FileExistsError:
                raise _AlreadyExists from None
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _make_folder(folder: Path, never: Path | None) -> None:
    if folder != never and not folder.is_dir():
        _make_folder(folder.parent, never)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


class Ranges:
    """An object that is downloaded in slices. Its end, where Arrow keeps the index, comes with the first request."""

    def __init__(self, folder: RunFolder, path: str) -> None:
        self._folder, self._path = folder, path
        result = folder._bucket.get(path, options={"range": {"suffix": RANGE_BYTES}})
        self._size = result.meta["size"]
        self._tail = result.bytes()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> "pa.Buffer":
        import pyarrow as pa

        tail_start = self._size - len(self._tail)
        if part.start >= tail_start:
            return pa.py_buffer(self._tail)[part.start - tail_start : part.stop - tail_start]
        with self._folder._as_storage_error("read", self._path):
            return pa.py_buffer(self._folder._bucket.get_range(self._path, start=part.start, end=part.stop))
