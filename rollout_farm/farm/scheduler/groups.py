"""Which rollouts are owed, under way, held for a review or done. It has no Ray, sockets or clock inside.

A rollout is done when an outcome of it has been committed that is not a failure, or is one with no attempt left.
Only open groups are held, so memory follows the work in flight and not the length of the run.
"""

import heapq
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from rollout_farm.config.revisions import Revision
from rollout_farm.config.tree import Tree
from rollout_farm.errors import Failure
from rollout_farm.farm.branching import Branching
from rollout_farm.farm.origin import Origin
from rollout_farm.farm.plan import Group, rollout_seed
from rollout_farm.farm.scheduler.jobs import AttemptJob, Job, RegradeJob, ReviewJob
from rollout_farm.rollout.review import GroupReview
from rollout_farm.scoring.blame import doubts_in, is_graded, voided
from rollout_farm.store.scores import slim
from rollout_farm.trace.outcome import Identity, Outcome

_LONGEST_BACKOFF = 30
_SPARE_REVIEWS = 3
_UNGRADED = (8, 64)
"""With so many groups and rollouts of a taskset ungraded, and none graded, its grader is taken to be broken."""


@dataclass(slots=True)
class OpenGroup:
    group: Group
    done: dict[str, Outcome] = field(default_factory=dict)
    """By rollout."""
    held: dict[str, Outcome] = field(default_factory=dict)
    """Those that await a review. Nothing of them is committed until it is over."""
    in_review: set[str] = field(default_factory=set)
    reviews: int = 0
    """Since the last that brought an outcome."""
    tried_nodes: set[str] = field(default_factory=set)
    """Those whose doubts have had a review."""
    branching: Branching | None = None


class OpenGroups:
    def __init__(self, attempts: int, seed: int, ranked: Collection[str] = ()) -> None:
        """`ranked` names the tasksets that have a judge of whole groups."""
        self.ready: deque[Job] = deque()
        self.open: dict[str, OpenGroup] = {}
        self._attempts, self._seed, self._ranked = attempts, seed, ranked
        self._revision: Revision | None = None
        """That of the latest group, which may have brought further tasksets."""
        self._unsettled: dict[str, AttemptJob] = {}
        self._final: list[Outcome] = []
        self._backing_off: list[tuple[float, str, AttemptJob]] = []
        self._holding: dict[str, OpenGroup] = {}
        self._to_check: dict[str, None] = {}
        """Groups that may have become ready for a review."""
        self._latest_graded: dict[tuple[str, str], Outcome] = {}
        """The latest graded rollout of each taskset and harness."""
        self._awaiting_control: dict[tuple[str, str], dict[str, OpenGroup]] = {}
        """The groups whose doubts wait for the first such rollout."""

    @property
    def owed(self) -> int:
        """Attempts that are ready, under way, held, awaiting their commit or awaiting a retry."""
        return len(self._unsettled)

    def admit(self, group: Group, earlier: Iterable[Outcome] = (), tree: Tree | None = None) -> list[Outcome] | None:
        """Owe a group's rollouts, but for those that `earlier` commands finished. Gives the group if none is left."""
        state = self.open[group.id] = OpenGroup(group)
        last = {outcome.identity.rollout_id: outcome for outcome in earlier}
        if group.revision and group.revision is not self._revision:
            self._revision, self._ranked = group.revision, {*self._ranked, *group.revision.config.ranked_tasksets}
        if group.stored:
            self._admit_stored(state, last)
            return self._if_whole(state)
        # A ranking cannot be extended, so a ranked group that is not whole runs again in full.
        again = group.taskset in self._ranked and sum(each.status != "failed" for each in last.values()) < group.size
        if tree and tree.turns:
            state.branching = Branching(tree, group.rollout_ids)
        for rollout_id in group.rollout_ids:
            outcome = last.get(rollout_id)
            if outcome and outcome.status != "failed" and not again:
                state.done[rollout_id] = outcome
                continue
            attempt, branching = outcome.identity.attempt + 1 if outcome else 1, state.branching
            if not (branching and branching.waits(rollout_id, attempt, state.done)):
                origin = branching.origin(rollout_id, state.done) if branching else group.origin
                self.ready.append(self._attempt(group, rollout_id, attempt, origin))
        return self._if_whole(state)

    def _admit_stored(self, state: OpenGroup, earlier: dict[str, Outcome]) -> None:
        """Such a group is committed all at once, and its failures are never retried."""
        group = state.group
        if earlier:
            state.done = earlier
            return
        for outcome in group.stored:
            self._unsettled[outcome.identity.attempt_id] = AttemptJob(outcome.identity, group, self._seed, 0)
        if group.regrade:
            self.ready.append(RegradeJob(group.id, group, self._seed, group.regrade))
        else:
            self._final += group.stored

    def take_final(self) -> list[Outcome]:
        """The stored outcomes that need no job, and only have to be committed."""
        final, self._final = self._final, []
        return final

    def skip(self, group_id: str) -> None:
        """Forget a stored group, of which nothing will be committed."""
        for outcome in self.open.pop(group_id).group.stored:
            del self._unsettled[outcome.identity.attempt_id]

    def settle(self, outcome: Outcome, now: float) -> tuple[bool, list[Outcome] | None]:
        """Take a committed outcome. Says whether it is its rollout's last, and gives the group if it is now whole."""
        identity = outcome.identity
        job, state = self._unsettled.pop(identity.attempt_id), self.open[identity.group_id]
        if state.held.pop(identity.rollout_id, None):
            state.in_review.discard(identity.rollout_id)
            state.reviews = 0
            if not state.held:
                del self._holding[identity.group_id]
        if outcome.component == "replay" and state.branching and job.origin:
            # A branch whose world differs from its parent's begins from nothing. It has cost no model call.
            self.ready.appendleft(
                self._attempt(job.group, identity.rollout_id, identity.attempt + 1, None, job.attempts_left)
            )
            return False, None
        if outcome.status == "failed" and outcome.retry and job.attempts_left:
            retry = self._attempt(
                job.group, identity.rollout_id, identity.attempt + 1, job.origin, job.attempts_left - 1
            )
            delay = min(2 ** max(self._attempts - job.attempts_left - 1, 0) - 1, _LONGEST_BACKOFF)
            heapq.heappush(self._backing_off, (now + delay, retry.identity.trace_id, retry))
            return False, None
        state.done[identity.rollout_id] = outcome
        self._branch_off(state, identity.rollout_id)
        self.note_graded(outcome)
        if state.held:
            self._to_check[identity.group_id] = None
        return True, self._if_whole(state)

    def lose(self, job: Job, failure: Failure, excused: bool) -> list[Outcome]:
        """The job's worker has died. Gives the failures to commit, which use up no attempt if they are `excused`."""
        held = job.work.held if isinstance(job, ReviewJob) else ()
        if isinstance(job, ReviewJob) and job.work.may_be_lost:
            for outcome in held:
                self.hold(outcome)
            return []
        lost = [outcome.identity for outcome in held] or [job.identity]
        for identity in lost if excused else ():
            self.excuse(identity)
        return [voided(Outcome(identity, "unscored"), failure) for identity in lost]

    def excuse(self, identity: Identity) -> None:
        """Its failure will use up no attempt."""
        attempt = self._unsettled[identity.attempt_id]
        self._unsettled[identity.attempt_id] = replace(attempt, attempts_left=attempt.attempts_left + 1)

    def hold(self, outcome: Outcome) -> None:
        """Take an outcome that awaits a review, or another one."""
        id, rollout_id = outcome.identity.group_id, outcome.identity.rollout_id
        state = self._holding[id] = self.open[id]
        state.held[rollout_id] = outcome
        state.in_review.discard(rollout_id)
        self._branch_off(state, rollout_id)  # Its review may wait for them.
        self._to_check[id] = None
        self.note_graded(outcome)

    def note_graded(self, outcome: Outcome) -> None:
        """If it was graded, it can be the control of other groups."""
        if is_graded(outcome):
            pair = outcome.identity.taskset, outcome.identity.harness
            self._latest_graded[pair] = outcome
            self._to_check |= dict.fromkeys(self._awaiting_control.pop(pair, ()))

    @property
    def held(self) -> Iterator[Outcome]:
        return (outcome for state in self._holding.values() for outcome in state.held.values())

    def wake(self, now: float) -> None:
        """Reviews and retries that are due go first, as the rest of their group is waiting."""
        changed, self._to_check = self._to_check, {}
        for state in (self._holding[id] for id in changed if id in self._holding):
            self._review(state, last_chance=False)
        for pair, waiting in list(self._awaiting_control.items()):
            if len(waiting) >= _UNGRADED[0] and sum(len(state.held) for state in waiting.values()) >= _UNGRADED[1]:
                for state in self._awaiting_control.pop(pair).values():
                    self._review(state, last_chance=True)
        while self._backing_off and self._backing_off[0][0] <= now:
            self.ready.appendleft(heapq.heappop(self._backing_off)[2])

    @property
    def stalled(self) -> bool:
        """Whether all that it owes waits for a rollout that has not been admitted."""
        waiting = (state for groups in self._awaiting_control.values() for state in groups.values())
        return bool(self._awaiting_control) and self.owed == sum(len(state.held) for state in waiting)

    def stop_waiting(self) -> None:
        """No other rollout will run, so settle the doubts with what there is."""
        self._awaiting_control.clear()
        for state in self._holding.values():
            self._review(state, last_chance=True)

    def unfinished(self) -> Iterator[list[Outcome]]:
        """What is done of each open group."""
        return (list(state.done.values()) for state in self.open.values() if state.done)

    def _review(self, state: OpenGroup, last_chance: bool) -> None:
        """A doubt waits for the rest of its group, as any of them that is graded on its node saves a control."""
        group, pair = state.group, (state.group.taskset, state.group.harness)
        ended, ranked = len(state.held) + len(state.done) == group.size, group.taskset in self._ranked
        if state.in_review or (ranked and not ended):
            return
        held = [state.held[id] for id in sorted(state.held)]
        nodes = sorted({doubt.node for outcome in held for doubt in doubts_in(outcome)})
        may_be_lost = state.reviews < len(nodes) + _SPARE_REVIEWS
        last_chance, control = last_chance or not may_be_lost, self._latest_graded.get(pair)
        if not (ended or last_chance):
            working = {outcome.node for outcome in state.done.values() if is_graded(outcome)}
            if not (nodes := [node for node in nodes if node in working]):
                return
        elif nodes and not (control or last_chance) and not (nodes := sorted({*nodes} - state.tried_nodes)):
            self._awaiting_control.setdefault(pair, {})[group.id] = state
            return
        if nodes and not ranked:
            held = [outcome for outcome in held if outcome.node == nodes[0]]
        state.in_review = {outcome.identity.rollout_id for outcome in held}
        state.reviews += 1
        state.tried_nodes.update(nodes[:1])
        others = (*state.done.values(), *(slim(each) for id, each in state.held.items() if id not in state.in_review))
        review = GroupReview(
            tuple(held), others, next(iter(nodes), None), control and slim(control), last_chance, may_be_lost
        )
        seed = self._unsettled[held[0].identity.attempt_id].seed
        self.ready.appendleft(ReviewJob(f"review-{uuid.uuid4().hex}", group, seed, review))

    def _branch_off(self, state: OpenGroup, parent_id: str) -> None:
        if branching := state.branching:
            for rollout_id, attempt in branching.released(parent_id):
                origin = branching.origin(rollout_id, state.done | state.held)
                self.ready.appendleft(self._attempt(state.group, rollout_id, attempt, origin))

    def _attempt(
        self, group: Group, rollout_id: str, attempt: int, origin: Origin | None, attempts_left: int | None = None
    ) -> AttemptJob:
        identity = Identity(
            trace_id=uuid.uuid4().hex,
            rollout_id=rollout_id,
            attempt=attempt,
            group_id=group.id,
            task_id=group.task.id,
            task_digest=group.task_digest,
            taskset=group.taskset,
            harness=group.harness,
            parent=origin.trace_id if origin else None,
            parent_turn=origin.turn if origin else None,
        )
        seed = rollout_seed(rollout_id, self._seed)
        job = AttemptJob(identity, group, seed, self._attempts - 1 if attempts_left is None else attempts_left, origin)
        self._unsettled[identity.attempt_id] = job
        return job

    def _if_whole(self, state: OpenGroup) -> list[Outcome] | None:
        if len(state.done) < state.group.size:
            return None
        del self.open[state.group.id]
        return [state.done[rollout_id] for rollout_id in state.group.rollout_ids]
