from rollout_farm.farm.scheduler.quarantine import Quarantine
from rollout_farm.trace.outcome import Identity

A, B = (Identity(f"trace-{task}", "rollout", 1, "group", task, "", "set", "chat") for task in "ab")


def suspecting_a():
    quarantine = Quarantine()
    assert not quarantine.worker_died("", [A, B], {A.trace_id})
    assert (quarantine.solo_task(A), quarantine.solo_task(B)) == ("set/a", "")
    return quarantine


def rollouts_until_cleared(quarantine):
    count = 0
    while quarantine.solo_task(A) and count < 1000:
        quarantine.survived(A, "set/a")
        count += 1
    return count


def test_only_deaths_in_a_row_make_a_suspect_of_a_task_whose_code_was_not_running():
    quarantine = Quarantine()
    for _ in range(3):
        assert not quarantine.tasks
        quarantine.worker_died("", [A, A, B], ())
        quarantine.survived(B, "")
    assert list(quarantine.tasks) == ["set/a"]


def test_a_suspect_is_cleared_by_one_rollout_alone_and_by_none_in_a_shared_worker():
    quarantine = suspecting_a()
    quarantine.survived(A, "")
    assert rollouts_until_cleared(quarantine) == 1


def test_a_suspect_whose_worker_is_killed_from_outside_is_not_blamed():
    quarantine = suspecting_a()
    for _ in range(2):
        assert not quarantine.worker_died("set/a", [A], ())
        assert rollouts_until_cleared(quarantine) == 1


def test_a_task_is_blamed_for_a_death_alone_in_its_own_code_and_is_let_back_in_the_end():
    quarantine = suspecting_a()
    assert quarantine.worker_died("set/a", [A], {A.trace_id})
    assert rollouts_until_cleared(quarantine) == 32


def test_a_task_that_kills_from_outside_its_own_code_is_blamed_from_its_second_death_alone():
    quarantine = suspecting_a()
    assert [quarantine.worker_died("set/a", [A], ()) for _ in range(3)] == [False, True, True]
