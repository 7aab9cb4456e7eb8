"""The version that every stored file carries, and the JSON records that carry it, with or without a checksum."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from rollout_farm.errors import StorageError
from rollout_farm.store.folder import RunFolder

FORMAT = 1
"""Of a file without checksums."""
CHECKED_FORMAT = 2
"""Of a file that must have them, as all that a run commits does."""
T = TypeVar("T")

_CHECKSUM = b',"checksum":"'
_END_BYTES = len(_CHECKSUM) + 16 + len(b'"}\n')


def damaged(where: str, reason: object) -> StorageError:
    return StorageError(f"{where} is damaged ({reason}): restore it from a copy")


def check_format(found: object, where: str, has_checksums: bool) -> None:
    if not str(found).isdecimal():
        raise StorageError(f"{where} has no format version, so rollout-farm did not write it")
    if (number := int(str(found))) > CHECKED_FORMAT:
        raise StorageError(
            f"{where} has format {found}, and this rollout-farm reads up to {CHECKED_FORMAT}: upgrade it"
        )
    if number == CHECKED_FORMAT and not has_checksums:
        raise damaged(where, "it has lost its checksum")


def encode_record(content: Mapping[str, Any], indent: int | None = None) -> bytes:
    # Unlike msgspec, the standard library writes lone surrogates.
    separators = None if indent else (",", ":")
    return json.dumps({**content, "format": FORMAT}, indent=indent, separators=separators).encode() + b"\n"


def encode_checked(content: Mapping[str, Any]) -> bytes:
    """Its last key is the checksum of the bytes before that."""
    return _with_checksum(json.dumps({**content, "format": CHECKED_FORMAT}, separators=(",", ":")).encode()[:-1])


def _with_checksum(start: bytes) -> bytes:
    return b'%b%b%b"}\n' % (start, _CHECKSUM, xxh3_64_hexdigest(start).encode())


def read_record(folder: RunFolder, path: str) -> dict[str, Any] | None:
    if (data := folder.get(path)) is None:
        return None
    where, has_checksum = f"{folder.uri}/{path}", data[-_END_BYTES:].startswith(_CHECKSUM)
    if has_checksum and data != _with_checksum(data[:-_END_BYTES]):
        raise damaged(where, "it does not match its checksum")
    try:
        record = json.loads(data)
    except ValueError as error:
        raise damaged(where, error) from None
    check_format(record.get("format") if isinstance(record, dict) else None, where, has_checksum)
    return {key: value for key, value in record.items() if key != "checksum"}


def read_struct(folder: RunFolder, path: str, kind: type[T]) -> T | None:
    """Keys that `kind` lacks are a later release's, and are passed over."""
    record = read_record(folder, path)
    try:
        return None if record is None else msgspec.convert(record, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise damaged(f"{folder.uri}/{path}", error) from None


def record_numbers(folder: RunFolder, prefix: str, after: str = "") -> list[int]:
    """Of the numbered records in the folder `prefix`, in order."""
    names = (path.removeprefix(f"{prefix}/").removesuffix(".json") for path in folder.list(prefix, after))
    return sorted(int(name) for name in names if name.isdecimal())
