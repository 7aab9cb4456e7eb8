"""The driver's side of reviews, and of a budget."""

import dataclasses

import pytest
from msgspec.structs import replace

from rollout_farm.config.budget import Budget
from rollout_farm.config.config import Config
from rollout_farm.config.prices import PriceList
from rollout_farm.config.source import Source
from rollout_farm.errors import Unexplained
from rollout_farm.farm.plan import Group
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.budget import BudgetMeter
from rollout_farm.farm.scheduler.groups import OpenGroups
from rollout_farm.scoring.blame import doubted, ungraded
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import write_outcomes
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, Receipt

GROUP = Group("g-0", "set", "chat", Task(id="t", prompt="?"), "", 3)


def scored(identity, calls=1):
    receipt = Receipt("f", 1, 90 * calls, 10 * calls, 0, (), (), 0, 0, None, side_calls=calls - 1)
    return Outcome(identity, "scored", 1.0, receipt=receipt)


def failed(identity, retry=True):
    return Outcome(identity, "failed", retry=retry)


def take(open_groups):
    open_groups.wake(1e9)
    return [open_groups.ready.popleft() for _ in range(len(open_groups.ready))]


@pytest.fixture
def open_groups():
    open_groups = OpenGroups(3, 0, {"set"})
    open_groups.admit(GROUP)
    return open_groups


def test_a_group_is_ranked_once_its_last_rollout_has_ended_for_good(open_groups):
    a, b, c = take(open_groups)
    open_groups.hold(scored(a.identity))
    open_groups.hold(scored(b.identity))
    open_groups.settle(failed(c.identity), 0)
    [retry] = take(open_groups)
    assert retry.identity.attempt == 2
    open_groups.settle(failed(retry.identity, retry=False), 0)
    [ranking] = take(open_groups)
    assert [outcome.identity for outcome in ranking.work.held] == [a.identity, b.identity]
    *_, (_, whole) = (open_groups.settle(outcome, 0) for outcome in ranking.work.held)
    assert (len(whole), take(open_groups), open_groups.owed) == (3, [], 0)


def test_a_review_that_is_lost_is_ordered_again_a_few_times_and_nobody_is_sampled_again(open_groups):
    for job in take(open_groups):
        open_groups.hold(scored(job.identity))
    chances = []
    while not chances or chances[-1]:
        [job] = take(open_groups)
        chances.append(job.work.may_be_lost)
        for outcome in job.work.held:
            open_groups.hold(outcome)
    assert (chances, [outcome.identity.attempt for outcome in job.work.held]) == ([True] * 3 + [False], [1, 1, 1])


def test_a_doubt_is_reviewed_as_soon_as_a_rollout_on_its_node_vouches_for_it_and_else_on_its_node():
    open_groups = OpenGroups(3, 0)
    open_groups.admit(GROUP)
    a, b, c = (job.identity for job in take(open_groups))
    open_groups.hold(doubted(replace(scored(a), node="here")))
    assert take(open_groups) == []
    open_groups.settle(replace(scored(b), node="here"), 0)
    [early] = take(open_groups)
    assert (early.work.node, [outcome.identity for outcome in early.work.held]) == ("here", [a])
    open_groups.hold(doubted(replace(scored(c), node="there")))
    assert take(open_groups) == []
    open_groups.settle(replace(scored(a), node="here"), 0)
    assert [job.work.node for job in take(open_groups)] == ["there"]


@pytest.mark.parametrize("ending", ["a rollout is graded", "nothing else will run", "many are like it"])
def test_a_doubt_with_no_control_waits_for_the_first_graded_rollout(ending):
    open_groups, count = OpenGroups(3, 0), 22 if ending == "many are like it" else 1
    for number in range(count):
        open_groups.admit(dataclasses.replace(GROUP, id=f"g{number}-0"))
    for job in take(open_groups):
        open_groups.hold(ungraded(scored(job.identity), Unexplained("grader", "it raised"), 0))
    for job in take(open_groups):
        assert (job.work.stranger, job.work.last_chance) == (None, False)
        for outcome in job.work.held:
            open_groups.hold(outcome)
    if count == 1:
        assert (take(open_groups), open_groups.stalled) == ([], True)
    if ending == "a rollout is graded":
        open_groups.admit(GROUP)
        open_groups.settle(scored(take(open_groups)[0].identity), 0)
    elif ending == "nothing else will run":
        open_groups.stop_waiting()
    reviews = [(job.work.stranger is not None, job.work.last_chance) for job in take(open_groups)]
    assert reviews == [(True, False) if ending == "a rollout is graded" else (False, True)] * count


def test_a_resumed_run_ranks_a_broken_group_anew_and_leaves_a_whole_one(open_groups):
    a, b, c = (job.identity for job in take(open_groups))
    resumed = OpenGroups(3, 0, {"set"})
    assert resumed.admit(GROUP, [scored(a), scored(b), failed(c)]) is None
    assert [job.identity.attempt for job in resumed.ready] == [2, 2, 2]
    assert OpenGroups(3, 0, {"set"}).admit(GROUP, map(scored, (a, b, c)))


def test_a_group_that_was_ranked_anew_counts_once_with_its_new_scores(open_groups, tmp_path):
    a, b, c = (job.identity for job in take(open_groups))
    again = [replace(scored(replace(each, attempt=2)), reward=0.5) for each in (a, b, c)]
    folder = RunFolder(tmp_path)
    journal = Journal(folder)
    for file, outcomes in (("scores/1.arrow", [failed(a), scored(b), scored(c)]), ("scores/2.arrow", again)):
        write_outcomes(folder, file, outcomes)
        journal.append(scores=(file,))
    run_state = RunState(Config.load(Source({"run": {"output": "unused", "group_size": 3}}, tmp_path)), "eval")
    run_state.replay(folder, Journal(folder))
    assert (run_state.summary()["scored"], run_state.summary()["mean_reward"], run_state.open_earlier) == (3, 0.5, {})


@pytest.mark.parametrize("budget", [Budget(calls=1000), Budget(tokens=100_000), Budget(calls=1000, tokens=10**9)])
def test_a_budget_is_passed_by_less_than_one_rollout_and_allows_many_at_once(open_groups, budget):
    meter, under_way, most, identity = BudgetMeter(budget, PriceList()), 0, 0, open_groups.ready[0].identity
    while under_way := under_way + meter.room(under_way):
        most, under_way = max(most, under_way), under_way - 1
        meter.pay(scored(identity, calls=7))
    assert 1000 <= meter.spent[0] < 1007
    assert most > 100
    assert BudgetMeter(Budget(), PriceList()).room(0) is None
