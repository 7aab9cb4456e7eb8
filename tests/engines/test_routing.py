from collections import Counter

from rollout_farm.engines.routing import SUSPECT_SECONDS, Route, Router


def router_of(*replicas):
    router = Router()
    router.set_replicas(replicas)
    return router


def call(router, route, now=0.0):
    replica = router.begin(route, now)
    router.end(replica)
    return replica


def test_separate_proxies_put_a_group_on_the_same_replica_and_groups_spread():
    one, other = router_of("a", "b", "c"), router_of("c", "a", "b")
    places = [call(one, Route(f"group-{n}")) for n in range(300)]
    assert places == [call(other, Route(f"group-{n}")) for n in range(300)]
    assert min(Counter(places)[replica] for replica in "abc") > 70


def test_a_group_spills_over_only_under_load():
    router = router_of("a", "b", "c", "d")
    assert len({router.begin(Route("group"), 0) for _ in range(8)}) == 1
    assert max(Counter(router.begin(Route("group"), 0) for _ in range(400)).values()) < 140


def test_a_rollout_stays_until_its_replica_is_removed():
    router, route = router_of("a"), Route("group")
    call(router, route)
    router.set_replicas(list("abcdefgh"))
    assert {router.begin(route, 0) for _ in range(100)} == {"a"}
    router.set_replicas(["b"])
    assert call(router, route) == "b"


def test_a_replica_that_failed_is_passed_over_for_a_while():
    router, route = router_of("a", "b"), Route("group")
    first = call(router, route)
    router.fail(route, first, now=100)
    second = call(router, route, now=101)
    assert first != second == call(router, Route("group"), now=101)
    assert call(router, Route("group"), now=100 + SUSPECT_SECONDS) == first
    assert call(router, route, now=100 + SUSPECT_SECONDS) == second


def test_when_all_have_failed_they_are_tried_in_turn():
    router, route, tried = router_of("a", "b", "c"), Route("group"), []
    for now in range(6):
        tried.append(call(router, route, now))
        router.fail(route, tried[-1], now)
    assert sorted(tried[:3]) == ["a", "b", "c"]
    assert tried[3:] == tried[:3]
