"""What a commit can record besides files and steps. On disk, its events are the keys of its `note`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

Drop = Literal["too_few", "equal_rewards", "stale", "changed", "rolled_back"]
Action = Literal["pause", "resume", "drain"]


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


@dataclass(frozen=True, slots=True)
class ChangeAnswered:
    change: int
    step: int
    """The first that it holds for."""
    action: Action | None = None
    refusal: str | None = None


@dataclass(frozen=True, slots=True)
class RanUnder:
    """The settings that the scores of this commit were made under."""

    digests: Mapping[str, str]
    """By group id."""


@dataclass(frozen=True, slots=True)
class RolledBack:
    """The steps from this one on are abandoned, and so is every group that has a score and is in no earlier step.

    A run that begins at a later step than 0 begins with this. The same commit accepts the step's weights.
    """

    step: int


@dataclass(frozen=True, slots=True)
class Interrupted:
    """Attempts were lost or cancelled. Their calls count, and their turns can be taken up."""

    file: str
    """It has a row of the scores table for each of their traces."""
    settings: str
    """A digest of the config and the code that they ran under."""


@dataclass(frozen=True, slots=True)
class TakenUp:
    """How many attempts that followed an interruption were "resumed", and how many began afresh, by cause."""

    counts: Mapping[str, int]


Event = (
    GroupsDropped
    | RunAgain
    | OfferAccepted
    | OfferRefused
    | RequestAccepted
    | RequestRefused
    | SettingsChanged
    | ChangeAnswered
    | RanUnder
    | RolledBack
    | Interrupted
    | TakenUp
)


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
            case SettingsChanged():
                note["changed"] = asdict(event)
            case ChangeAnswered():
                note["change"] = asdict(event)
            case RanUnder(digests) if digests:
                note["ran_under"] = dict(digests)
            case RolledBack(step):
                note["rolled_back"] = step
            case Interrupted():
                note["interrupted"] = asdict(event)
            case TakenUp(counts):
                note["taken_up"] = dict(counts)
    return note


def from_note(note: Mapping[str, Any]) -> Iterator[Event]:
    """Other keys are another release's, and are passed over."""
    if "rolled_back" in note:
        yield RolledBack(note["rolled_back"])
    if interrupted := note.get("interrupted"):
        yield Interrupted(interrupted["file"], interrupted["settings"])
    if "taken_up" in note:
        yield TakenUp(note["taken_up"])
    if "ran_under" in note:
        yield RanUnder(note["ran_under"])
    if changed := note.get("changed"):
        yield SettingsChanged(changed["step"], changed["settings"], changed["edited"], changed["pinned"])
    if change := note.get("change"):
        yield ChangeAnswered(change["change"], change["step"], change["action"], change["refusal"])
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
