"""A trainer's requests for the tasks of a step, and the groups that the driver makes of each.

Requests are numbered from 0, without gaps. The driver answers them in that order, each in a commit.
"""

import json
import uuid
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from rollout_farm.errors import StorageError
from rollout_farm.store.events import RequestAccepted
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_checked, read_struct

DIFFERENT_REQUEST = "that step has a different request already; repeat that one, or roll back to ask anew"


class RequestedTask(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    taskset: str | None = None
    fields: dict[str, Any] | None = None
    """Of a task that the trainer made, and None for one of the taskset's own."""
    class_name: str = ""


class Request(msgspec.Struct, frozen=True):
    step: int
    tasks: tuple[RequestedTask, ...]
    group_size: int | None = None

    def digest(self) -> str:
        return xxh3_128_hexdigest(json.dumps(msgspec.to_builtins(self), sort_keys=True).encode())


class AcceptedGroup(msgspec.Struct, frozen=True):
    position: int
    """Of its task in the request."""
    taskset: str
    harness: str
    task_id: str
    task_digest: str
    size: int


class _Groups(msgspec.Struct, frozen=True):
    groups: list[AcceptedGroup]


def write_request(folder: RunFolder, request: Request, first: int) -> int:
    """Gives its number. If the same request is there from `first` on, as from another rank, that one stands for it."""
    data, number = encode_checked(msgspec.to_builtins(request)), first
    while True:
        if (found := read_request(folder, number)) is None:
            if folder.create(_path(number), data):
                return number
            folder.list("requests")  # NFS remembers that a file was absent until its folder is looked at.
        elif found.digest() == request.digest():
            return number
        else:
            number += 1


def read_request(folder: RunFolder, number: int) -> Request | None:
    return read_struct(folder, _path(number), Request)


def accepted_request(folder: RunFolder, accepted: RequestAccepted) -> Request:
    if (request := read_request(folder, accepted.request)) is None:
        raise StorageError(f"{folder.uri}/{_path(accepted.request)} is missing: restore it")
    return request


def write_groups(folder: RunFolder, step: int, groups: list[AcceptedGroup]) -> str:
    """Gives the file, which has a name of its own, so that a driver that has been taken over replaces nothing."""
    file = f"plans/groups-{step:06}-{uuid.uuid4().hex[:12]}.json"
    folder.put(file, encode_checked(msgspec.to_builtins(_Groups(groups))))
    return file


def read_groups(folder: RunFolder, accepted: RequestAccepted) -> list[AcceptedGroup]:
    """In the order of the request."""
    if (stored := read_struct(folder, accepted.groups, _Groups)) is None:
        raise StorageError(f"{folder.uri}/{accepted.groups} is missing: restore it")
    return stored.groups


def _path(number: int) -> str:
    return f"requests/{number:09}.json"
