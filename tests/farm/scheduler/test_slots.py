"""Slots and replicas, driven in virtual time."""

import itertools
from collections import Counter

from rollout_farm.engines.load import Load
from rollout_farm.farm.scheduler.slots import Admission, Claim, GroupClaim

CACHE, WINDOW = 100_000, 10_000


class Engines:
    """Each starts with 40 slots. `read` is one reading of each, a second after the last."""

    def __init__(self, names="a", metered=True, fixed=64):
        self.admission, self.names, self.now, self.on = Admission(fixed), names, 0, {}
        self._numbers = itertools.count()
        self.admission.set_replicas(list(names))
        if metered:
            self.read(lambda name, agents: Load(0, 0, 0, CACHE))

    def ask(self, groups, size=1):
        claims = []
        for party in (GroupClaim(next(self._numbers)) for _ in range(groups)):
            claims += [Claim(str(next(self._numbers)), party) for _ in range(size)]
        for claim in claims:
            self.admission.ask(claim)
        self.grant()
        return claims

    def grant(self):
        granted = dict(self.admission.grant(self.now))
        self.on |= granted
        return granted

    def release(self, *claims):
        for claim in claims:
            self.admission.release(claim, self.now)
            self.on.pop(claim, None)

    def read(self, load):
        self.now += 1
        for name in self.names:
            self.admission.observe(name, load(name, self.counts[name]), WINDOW, self.now)

    def churn(self, load, seconds=300):
        """A tenth of the agents end in each second, and there are always more."""
        for _ in range(seconds):
            self.ask(self.admission.slots - len(self.on))
            self.read(load)
            self.release(*list(self.on)[: max(len(self.on) // 10, 1)])
        return self.admission.slots

    @property
    def counts(self):
        return Counter(self.on.values())


def contexts(tokens, running=1.0):
    return lambda name, agents: Load(int(agents * running), 0, int(agents * running) * tokens, CACHE)


def test_without_readings_the_number_is_fixed_and_shared():
    engines = Engines("abc", metered=False, fixed=10)
    claims = engines.ask(20)
    assert sorted(engines.counts.values()) == [3, 3, 4]
    engines.release(claims[0])
    assert list(engines.grant()) == [claims[10]]


def test_the_limit_settles_where_the_contexts_fill_the_cache_and_follows_them():
    engines = Engines()
    for tokens in (500, 5000, 1000):
        assert 0.75 <= engines.churn(contexts(tokens)) * tokens / CACHE <= 0.95


def test_agents_between_calls_count_although_the_gauge_leaves_them_out():
    assert Engines().churn(contexts(1000, running=0.25)) == Engines().churn(contexts(1000))


def test_the_short_contexts_of_the_first_agents_do_not_bring_on_a_flood():
    engines = Engines()
    engines.ask(500)
    for second in range(300):
        engines.read(contexts(10 + 8 * second))
        engines.grant()
    assert len(engines.on) * 2400 < 1.5 * CACHE


def test_a_batch_that_is_full_is_kept_full_with_a_short_queue():
    def batch_of_100(name, agents):
        return Load(min(agents, 100), max(agents - 100, 0), 10 * min(agents, 100), CACHE)

    assert 100 <= Engines().churn(batch_of_100) <= 150


def test_one_agent_may_run_however_large_it_is():
    assert Engines().churn(contexts(CACHE)) == 1


def test_slots_come_back_after_a_lull_on_a_replica_that_others_half_fill():
    def shared(name, agents):
        return Load(100 + agents, 0, (100 + agents) * 500, CACHE)

    engines = Engines()
    engines.ask(1)
    for _ in range(100):
        engines.read(shared)
    assert 60 <= engines.churn(shared) <= 90  # There is room for 80.


def test_a_group_stays_together_and_groups_spread():
    engines = Engines("abcd")
    claims = engines.ask(8, size=16)
    assert all(len({engines.on[claim] for claim in claims[at : at + 16]}) == 1 for at in range(0, 128, 16))
    assert engines.counts == dict.fromkeys("abcd", 32)


def test_a_group_too_large_for_one_replica_is_split():
    engines = Engines("abcd")
    engines.ask(1, size=64)
    assert len(engines.on) == 64 and max(engines.counts.values()) <= 32


def test_an_agent_that_runs_again_goes_first_and_back_to_its_cache():
    engines = Engines("ab")
    claims = engines.ask(100)
    again, replica = claims[79], engines.on[claims[79]]
    engines.release(again, *[claim for claim in claims[:6] if engines.on[claim] != replica])
    engines.admission.ask(again)
    assert next(iter(engines.grant().items())) == (again, replica)


def test_a_claim_that_is_given_up_while_it_waits_gets_nothing():
    engines = Engines(metered=False, fixed=1)
    first, second, third = engines.ask(3)
    engines.release(second, first)
    assert list(engines.grant()) == [third]


def test_the_agents_of_a_replica_that_goes_are_spread_over_the_rest():
    engines = Engines("abc")
    claims = engines.ask(30)
    engines.admission.set_replicas(["a", "b"])
    assert len(engines.grant()) == 10 and engines.counts == {"a": 15, "b": 15}
    engines.release(*claims)
    assert engines.admission.stats.running == 0


def moves(on_a, on_b, running=0.5):
    """Between two replicas with 20 agents each, whose contexts have these lengths."""
    engines, moved = Engines("ab"), []
    engines.churn(contexts(1000), seconds=100)
    engines.release(*engines.on)
    engines.grant()
    engines.release(*engines.on)
    engines.ask(40)
    for _ in range(20):
        engines.read(lambda name, agents: contexts(on_a if name == "a" else on_b, running)(name, agents))
        moved += engines.grant().values()
    return moved


def test_agents_move_only_off_a_cache_that_overflows_and_only_to_one_with_room():
    assert moves(8000, 100) and set(moves(8000, 100)) == {"b"} and len(moves(8000, 100)) <= 8
    assert moves(4500, 100) == moves(8000, 8000) == []


def test_agents_in_the_middle_of_their_only_call_are_not_moved():
    assert moves(8000, 100, running=1) == []
