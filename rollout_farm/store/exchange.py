"""What a trainer writes into a run folder: offers of new weights, and the steps that it no longer needs.

The driver answers each offer in a commit, with an `OfferAccepted` or an `OfferRefused`.
"""

from typing import Any, Literal

import msgspec

from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_checked, read_record, read_struct


class Offer(msgspec.Struct, frozen=True):
    version: int
    """How many steps these weights have been trained on."""
    kind: Literal["checkpoint", "lora", "nccl"] = "checkpoint"
    path: str = ""
    transfer: dict[str, Any] = {}


def write_offer(folder: RunFolder, offer: Offer) -> int:
    """Offers are numbered from 0, without gaps. Gives this one's number."""
    number = len(folder.list("weights"))
    while not folder.create(_offer_path(number), encode_checked(msgspec.to_builtins(offer))):
        number += 1
    return number


def read_offer(folder: RunFolder, number: int) -> Offer | None:
    return read_struct(folder, _offer_path(number), Offer)


def write_release(folder: RunFolder, rank: int, before: int) -> None:
    """Say that a rank will never again read the steps before `before`."""
    folder.put(_release_path(rank), encode_checked({"before": before}))


def read_released(folder: RunFolder, ranks: int) -> int:
    """The first step that some rank may still need."""
    return min(int((read_record(folder, _release_path(rank)) or {}).get("before", 0)) for rank in range(ranks))


def _offer_path(number: int) -> str:
    return f"weights/{number:09}.json"


def _release_path(rank: int) -> str:
    return f"released/rank-{rank:02}.json"
