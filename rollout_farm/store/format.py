"""The version that every stored file carries, and the JSON records that carry it."""

import json
from collections.abc import Mapping
from typing import Any

from rollout_farm.errors import StorageError
from rollout_farm.store.folder import RunFolder

FORMAT = 1


def check_format(found: object, where: str) -> None:
    if not str(found).isdecimal():
        raise StorageError(f"{where} has no format version, so rollout-farm did not write it")
    if int(str(found)) > FORMAT:
        raise StorageError(f"{where} has format {found}, and this rollout-farm reads up to {FORMAT}: upgrade it")


def encode_record(content: Mapping[str, Any], indent: int | None = None) -> bytes:
    # Unlike msgspec, the standard library writes lone surrogates.
    separators = None if indent else (",", ":")
    return json.dumps({**content, "format": FORMAT}, indent=indent, separators=separators).encode() + b"\n"


def read_record(folder: RunFolder, path: str) -> dict[str, Any] | None:
    if (data := folder.get(path)) is None:
        return None
    try:
        record = json.loads(data)
    except ValueError as error:
        raise StorageError(f"{folder.uri}/{path} is damaged: {error}") from None
    check_format(record.get("format") if isinstance(record, dict) else None, f"{folder.uri}/{path}")
    return dict(record)
