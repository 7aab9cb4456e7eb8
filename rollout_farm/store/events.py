"""What a commit can record besides files and steps. On disk, its events are the keys of its `note`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Drop = Literal["too_few", "equal_rewards", "stale", "changed", "rolled_back"]


@dataclass(frozen=True, slots=True)
class GroupsDropped:
    """No step will take these groups."""

    reasons: Mapping[str, Drop]
    """By group id."""


@dataclass(frozen=True, slots=True)
class RunAgain:
    """A likely bug in the user's code struck these scored attempts, so they no longer count."""

    trace_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class OfferAccepted:
    offer: int
    version: int
    """The version that the farm now serves. It is above the offer's if the trainer is catching up after a restart."""
    restored: bool = False
    """The weights were loaded though their version was not new."""
    adapter: bool = False
    """They are a LoRA adapter, which replaces the adapter before it."""


@dataclass(frozen=True, slots=True)
class OfferRefused:
    offer: int
    reason: str


@dataclass(frozen=True, slots=True)
class RequestAccepted:
    request: int
    step: int
    digest: str
    """Of the request, by which a repeat of it is known."""
    groups: str
    """The file that lists the groups which the step will hold."""


@dataclass(frozen=True, slots=True)
class RequestRefused:
    request: int
    reason: str


@dataclass(frozen=True, slots=True)
class SettingsChanged:
    step: int
    """The first that the new settings hold for."""
    settings: dict[str, Any]
    """As in `config/patches.py`."""
    edited: bool = False
    """It was made by restarting with another config. Values that may be keys are masked."""
    pinned: bool = False
    """Its sender named the step, so a rollback does not move it."""


Event = GroupsDropped | RunAgain | OfferAccepted | OfferRefused | RequestAccepted | RequestRefused


def to_note(events: Iterable[Event]) -> dict[str, Any]:
    """A commit holds one event of each kind at most. One that names no group or trace is left out."""
    note: dict[str, Any] = {}
    for event in events:
        match event:
            case GroupsDropped(reasons) if reasons:
                note["dropped"] = dict(reasons)
            case RunAgain(trace_ids) if trace_ids:
                note["run_again"] = list(trace_ids)
            case OfferAccepted(offer, version, restored, adapter):
                flags = {"restored": restored, "adapter": adapter}
                note |= {"offer": offer, "version": version} | {name: True for name in flags if flags[name]}
            case OfferRefused(offer, reason):
                note |= {"offer": offer, "refused": reason}
            case RequestAccepted(request, step, digest, groups):
                note["request"] = {"number": request, "step": step, "digest": digest, "groups": groups}
            case RequestRefused(request, reason):
                note["request"] = {"number": request, "refused": reason}
    return note


def from_note(note: Mapping[str, Any]) -> Iterator[Event]:
    """Other keys are another release's, and are passed over."""
    if "dropped" in note:
        yield GroupsDropped(note["dropped"])
    if "run_again" in note:
        yield RunAgain(tuple(note["run_again"]))
    if (answer := note.get("request")) and "refused" in answer:
        yield RequestRefused(answer["number"], answer["refused"])
    elif answer:
        yield RequestAccepted(answer["number"], answer["step"], answer["digest"], answer["groups"])
    if "refused" in note:
        yield OfferRefused(note["offer"], note["refused"])
    elif "offer" in note:
        yield OfferAccepted(note["offer"], note["version"], "restored" in note, "adapter" in note)
