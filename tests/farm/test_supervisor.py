"""When a job's driver is started again. tests/cluster/test_jobs.py has real drivers, on Ray."""

import sys

import pytest

from rollout_farm.errors import RunError
from rollout_farm.farm.ray import replica_keeper
from rollout_farm.farm.ray.replica_keeper import ReplicaKeeper
from rollout_farm.farm.ray.supervisor import MOST_DEATHS, Supervisor

DRIVER = """
import os, signal, sys, time
from rollout_farm.farm.ray.job import supervise_in_ray_job, this_job
supervise_in_ray_job()
with open(sys.argv[1], "a") as starts:
    starts.write("x")
    start = starts.tell()
"""


def supervisor_of(ending, starts, **keeping):
    return Supervisor([sys.executable, "-c", DRIVER + ending, str(starts)], ReplicaKeeper(**keeping))


@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("sys.exit(1)", 1), ("sys.exit(2)", 2), ("os.kill(os.getpid(), 15)", 143)]
)
def test_a_driver_that_ends_on_purpose_ends_the_job(tmp_path, ending, status):
    assert supervisor_of(ending, tmp_path / "starts").run() == status
    assert (tmp_path / "starts").read_text() == "x"


def test_deaths_in_a_row_are_bounded_and_progress_begins_the_count_anew(tmp_path):
    ending = "start == 3 and this_job().note(deaths=0); os.kill(os.getpid(), 9)"
    with pytest.raises(RunError, match="drivers in a row died"):
        supervisor_of(ending, tmp_path / "starts").run()
    assert len((tmp_path / "starts").read_text()) == 2 + MOST_DEATHS


def test_a_driver_that_dies_while_it_is_being_stopped_is_not_started_again(tmp_path):
    ending = "signal.signal(15, lambda *_: os.kill(os.getpid(), 9)); this_job().ask('end', 'a'); time.sleep(99)"
    keeper = ReplicaKeeper()
    supervisor = Supervisor([sys.executable, "-c", DRIVER + ending, str(tmp_path / "starts")], keeper)
    keeper.end = supervisor.stop
    assert supervisor.run() == 137
    assert (tmp_path / "starts").read_text() == "x"


@pytest.mark.parametrize(("bound", "ended"), [(0, ["a", "b"]), (3600, [])])
def test_a_replica_ends_only_if_the_bound_passes_after_its_drivers_death(tmp_path, monkeypatch, bound, ended):
    def actors(spec, stack):
        stack.callback(found.append, spec)
        return []

    found = []
    monkeypatch.setattr(replica_keeper, "_actors", actors)
    ending = """
if start == 1:
    for name in "ab":
        this_job().ask("take", name, name)
    assert this_job().ask("take", "a", "a")[1]
    os.kill(os.getpid(), 9)
sys.exit(10 + this_job().ask("take", "a", "a")[1])
"""
    assert supervisor_of(ending, tmp_path / "starts", claim_seconds=bound).run() == (10 if ended else 11)
    assert found == ended
