"""What a trainer writes into a run folder: offers of new weights, changes, and the steps that it no longer needs.

The driver answers each offer and each change in a commit.
"""

from typing import Annotated, Any, Literal

import msgspec

from rollout_farm.store.events import Action
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_checked, read_record, read_struct, record_numbers


class CopiedFile(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[^./][^/]*$")]
    size: int
    checksums: list[str]
    """One for each part."""


class WeightCopy(msgspec.Struct, frozen=True):
    """The files of an offer, as `weight_copies.py` keeps them in the run."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f-]+$")]
    part_bytes: int
    files: list[CopiedFile]


class Offer(msgspec.Struct, frozen=True):
    version: int
    """How many steps these weights have been trained on."""
    kind: Literal["checkpoint", "lora", "nccl"] = "checkpoint"
    path: str = ""
    transfer: dict[str, Any] = {}
    rolls_back: bool = False
    """Training goes on from these weights, so all that came after them is abandoned."""
    copy: WeightCopy | None = None


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """Either other settings, as in `config/patches.py`, or an action."""

    settings: dict[str, Any] = {}
    step: int | None = None
    """By default, the first that can still change."""
    action: Action | None = None


def write_offer(folder: RunFolder, offer: Offer) -> int:
    return _append(folder, "weights", offer)


def count_offers(folder: RunFolder) -> int:
    return max(record_numbers(folder, "weights"), default=-1) + 1


def write_change(folder: RunFolder, change: Change) -> int:
    return _append(folder, "changes", change)


def read_change(folder: RunFolder, number: int) -> Change | None:
    return read_struct(folder, _path("changes", number), Change)


def read_offer(folder: RunFolder, number: int) -> Offer | None:
    return read_struct(folder, _path("weights", number), Offer)


def write_release(folder: RunFolder, rank: int, before: int) -> None:
    """Say that a rank will never again read the steps before `before`."""
    folder.put(_release_path(rank), encode_checked({"before": before}))


def read_released(folder: RunFolder, ranks: int) -> int:
    """The first step that some rank may still need."""
    return min(int((read_record(folder, _release_path(rank)) or {}).get("before", 0)) for rank in range(ranks))


def take_back_releases(folder: RunFolder, step: int) -> None:
    """The steps from `step` on are to be made anew, and no rank has read those."""
    for path in folder.list("released"):
        if path.endswith(".json") and (read_record(folder, path) or {}).get("before", 0) > step:
            folder.put(path, encode_checked({"before": step}))


def _append(folder: RunFolder, box: str, message: msgspec.Struct) -> int:
    """A box's messages are numbered from 0, without gaps. Gives this one's number."""
    number = max(record_numbers(folder, box), default=-1) + 1
    while not folder.create(_path(box, number), encode_checked(msgspec.to_builtins(message))):
        number += 1
    return number


def _path(box: str, number: int) -> str:
    return f"{box}/{number:09}.json"


def _release_path(rank: int) -> str:
    return f"released/rank-{rank:02}.json"
