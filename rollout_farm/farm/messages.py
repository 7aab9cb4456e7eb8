"""What the driver and a worker say to each other."""

from dataclasses import dataclass, field

from rollout_farm.config.revisions import Revision
from rollout_farm.farm.origin import Origin
from rollout_farm.farm.plan import Regrade
from rollout_farm.proxy.control import Address
from rollout_farm.rollout.review import GroupReview
from rollout_farm.trace.outcome import Identity, Outcome


@dataclass(frozen=True, slots=True)
class Order:
    """One job, as a worker gets it."""

    id: str
    work: Identity | GroupReview | Regrade
    """An attempt to run, rollouts to review, or a stored group to grade again."""
    task: bytes
    """Pickled apart from the order, as its class may live in a file that only the worker's config loads."""
    seed: int
    proxy: Address
    slot_requested: bool = False
    """Whether the driver already counts it as waiting for a slot."""
    revision: Revision | None = None
    """The settings of its group, in a run whose settings can change."""
    origin: Origin | None = None
    lost: Outcome | None = None
    """An interrupted attempt at the same rollout, whose turns this one goes on from."""


@dataclass(frozen=True, slots=True)
class ComingGroup:
    """What a worker needs to know to pull a group's images."""

    taskset: str
    harness: str
    task: bytes
    revision: Revision | None


@dataclass(slots=True)
class Assignment:
    """From the driver to one worker."""

    orders: list[Order] = field(default_factory=list)
    grants: list[tuple[str, str]] = field(default_factory=list)
    """Each is a job that gets a slot, and the URL of its replica. The URL is empty where there is no choice."""
    images: dict[str, ComingGroup | None] = field(default_factory=dict)
    """By id, the groups whose images it should pull and keep on its node, and None for those that have ended."""


@dataclass(slots=True)
class Report:
    """From one worker to the driver: what has happened since its last report. Jobs are named by their ids."""

    slot_requests: list[tuple[str, bool]] = field(default_factory=list)
    """In order, the jobs that now want a slot (true) or have given it back (false)."""
    finished: list[str] = field(default_factory=list)
    """The jobs that no longer hold a sandbox or a place in a proxy."""
    settled: list[str] = field(default_factory=list)
    """The jobs whose outcomes are in this report."""
    stored: list[tuple[str, list[Outcome]]] = field(default_factory=list)
    """Durable score files, whose traces are durable too."""
    held: list[Outcome] = field(default_factory=list)
    """Their traces are durable, but their scores wait for a review."""
    skipped: list[str] = field(default_factory=list)
    """Stored groups that got no new scores, and are left for the next command."""
    taken_up: list[str] = field(default_factory=list)
    """For each order with a lost attempt: "resumed", or why it began afresh."""
    error: Exception | None = None
    """A fault that ends the run."""
    last: bool = False
    """After `halt`: nothing more will come."""
