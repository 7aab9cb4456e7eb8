import pytest
from msgspec.structs import replace

from rollout_farm.config.tree import Tree
from rollout_farm.errors import Failure
from rollout_farm.farm.plan import Group
from rollout_farm.farm.scheduler.groups import OpenGroups
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.scoring.blame import voided
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Identity, Mishap, Outcome, Receipt, TurnReward


def scored(identity, reward=0.0, turns=3, **fields):
    receipt = Receipt("traces/0.arrow", turns, 9, 9, 0, (9,), (3,), 0, 0, None, last_reply_cut=False)
    return Outcome(identity, "scored", reward, receipt=receipt, **fields)


def ending(name, reward, parent=None, turn=None, **fields):
    return scored(Identity(name, name, 1, "g", "t", "d", "set", "bash", "main", parent, turn), reward, **fields)


TREE = [ending("a", 1), ending("b", 0, "a", 2), ending("c", 0, "a", 1), ending("d", 0, "c", 2)]


def test_a_segment_gets_the_value_at_its_end_minus_that_at_its_start():
    credits = Advantages().compute(TREE)
    assert [each.advantages for each in credits] == [{1: 0, 2: 0.25, 3: 0.5}, {3: -0.5}, {2: -0.25, 3: 0}, {3: 0}]
    assert [each.advantage for each in credits] == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize("estimator", ["mean", "scaled", "leave-one-out", "max-rl", "rae"])
def test_the_segments_of_a_path_add_up_to_the_estimators_advantage(estimator):
    a, b, _, _ = Advantages(estimator=estimator).compute(TREE)
    assert sum(a.advantages.values()) == pytest.approx(a.advantage)
    assert a.advantages[1] + a.advantages[2] + b.advantages[3] == pytest.approx(b.advantage)


def test_a_branch_counts_once_at_its_fork_however_many_endings_it_has():
    a, *_ = Advantages().compute([ending("a", 1), ending("c", 0, "a", 1), ending("d", 0, "c", 2)])
    assert a.advantages == pytest.approx({1: 0, 2: 0.5, 3: 0.5})


def test_masks_turn_rewards_and_floors_in_a_tree():
    cut = replace(TREE[0], stop="max_turns", turn_rewards=(TurnReward("tidy", 1, -1, 0.5),))
    floored = replace(TREE[3], mishaps=(Mishap("floor", "broke it"),))
    a, b, _, d = Advantages(mask_truncated=True).compute([cut, *TREE[1:3], floored])
    assert (a.advantage, a.weight, a.advantages, a.weights) == (0, 0, {1: -0.5, 2: 0.25}, {1: 1, 2: 1})
    assert d == b.advantages[3] == -0.5


def test_endings_without_their_parent_are_compared_as_wholes():
    assert Advantages().compute([ending("b", 1, "gone", 2), ending("c", 0, "gone", 2)]) == [0.5, -0.5]


def admitted(earlier=()):
    groups = OpenGroups(2, 0)
    groups.admit(Group("g", "set", "bash", Task(id="t", prompt="?"), "d", 4), earlier, Tree(turns=(1, 2)))
    return groups


def taken(groups):
    jobs = {job.identity.rollout_id: job.identity for job in groups.ready}
    groups.ready.clear()
    return jobs, {id: (who.parent, who.parent_turn) for id, who in jobs.items()}


def test_a_branch_begins_once_its_parent_has_ended_or_is_held_and_after_a_restart():
    groups = admitted()
    [root] = taken(groups)[0].values()
    groups.hold(scored(root))
    jobs, origins = taken(groups)
    assert origins == {"g-1": (root.trace_id, 2), "g-2": (root.trace_id, 1)}
    groups.settle(voided(Outcome(jobs["g-2"], "unscored"), Failure("worker", "it died")), 0)
    groups.wake(99)
    jobs, origins = taken(groups)
    assert origins == {"g-2": (root.trace_id, 1)}
    groups.settle(scored(jobs["g-2"]), 0)
    last = {"g-3": (jobs["g-2"].trace_id, 2)}
    assert taken(groups)[1] == last
    assert taken(admitted([scored(root), scored(jobs["g-2"])]))[1] == last | {"g-1": (root.trace_id, 2)}


@pytest.mark.parametrize("fields", [{"turns": 2}, {"flagged": True}, {"mishaps": (Mishap("floor", "broke it"),)}])
def test_a_parent_that_cannot_be_shared_passes_on_its_own_origin(fields):
    groups = admitted()
    [root] = taken(groups)[0].values()
    groups.settle(scored(root), 0)
    groups.settle(scored(taken(groups)[0]["g-2"], **fields), 0)
    assert taken(groups)[1] == {"g-3": (root.trace_id, 1)}
