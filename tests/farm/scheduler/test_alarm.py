"""Which runs are stopped for a bug, in virtual time, and what a resume makes of them."""

import pytest
from msgspec.structs import replace

from rollout_farm.errors import RunError
from rollout_farm.farm.scheduler.scheduler import Schedule
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.scores import write_outcomes
from rollout_farm.trace.outcome import Blame, Mishap
from tests.farm.scheduler.test_scheduler import Simulation, member, parity

TRACEBACK = "Traceback (most recent call last):\nNameError: name 'prise' is not defined"
TYPO = {"mishaps": (Mishap("tool_exception", "tool Shop.buy: NameError at shop.py:12", TRACEBACK, 2, "buy"),)}
CRASH = {"mishaps": (Mishap("crash", "ModuleNotFoundError", TRACEBACK),), "reward": 0.0}
REFUSAL = {"mishaps": (Mishap("tool_exception", "tool Shop.buy: ValueError at shop.py:9", TRACEBACK),)}
FLOOR = {"mishaps": (Mishap("grader_exception", "ValueError", TRACEBACK), Mishap("floor", "ValueError")), "reward": 0.0}
BROKEN = {"status": "failed", "reward": None, "error": "grader: it raised", "component": "grader"}
BROKEN |= {"mishaps": (Mishap("grader_exception", "NameError", TRACEBACK),), "blame": Blame("task", "so did others")}
SERVE = {"steps": 12, "max_staleness": 0}

modes = pytest.mark.parametrize("mode", ["eval", "generate", "serve"])


class Struck(Simulation):
    """`strike(job)` gives the fields that differ from a sound outcome's. With `folder`, it resumes and commits."""

    def __init__(self, mode, strike, count=20, folder=None, **sections):
        defaults = {"tasksets": [{"id": "arithmetic", "count": count}], "shards": {"groups_per_step": 1}}
        super().__init__(mode, **defaults | {"serve": SERVE} | sections)
        self.strike = strike
        if folder:
            self.keep_in(RunFolder(folder), mode)

    def ended(self, job, outcome):
        return replace(outcome, **self.strike(job) or {})

    def keep_in(self, folder, mode):
        self.run_state.replay(folder, journal := Journal(folder))
        self.schedule = schedule = Schedule(self.config, mode, self.run_state)
        settle, decide = schedule.settle, schedule.decide

        def settled(outcomes, now):
            if outcomes:
                write_outcomes(folder, file := f"scores/{outcomes[0].identity.trace_id}.arrow", outcomes)
                journal.append(scores=(file,))
            return settle(outcomes, now)

        def decided(now):
            decisions = decide(now)
            if decisions.plans or decisions.dropped:
                steps = tuple(plan.step for plan in decisions.plans)
                journal.append(planned=tuple(decisions.plans), steps=steps, note={"dropped": decisions.dropped})
            return decisions

        schedule.settle, schedule.decide = settled, decided

    def finish(self):
        assert self.run().schedule.done
        return self


@modes
@pytest.mark.parametrize("bug", [TYPO, CRASH, BROKEN], ids=["tool", "crash", "grader"])
@pytest.mark.parametrize("count", [1, 8, 1000])
def test_one_bug_stops_a_run_of_any_size_before_it_shards(mode, bug, count):
    run = Struck(mode, lambda job: bug, count, run={"concurrency": 4})
    with pytest.raises(RunError, match=r"looks like a bug.*\n    Traceback.*\n    NameError|has been set aside"):
        run.run()
    assert not run.plans and len(run.started) <= 36


@pytest.mark.parametrize("mode", ["generate", "serve"])
@pytest.mark.parametrize("weight", [1, 0.2])
def test_one_broken_taskset_among_several_gives_no_sample_and_stops_the_run(mode, weight):
    tasksets = [
        {"id": "arithmetic", "name": "sound"},
        {"id": "arithmetic", "name": "bad", "count": 3, "weight": weight},
    ]
    run = Struck(mode, lambda job: job.group.taskset == "bad" and CRASH, tasksets=tasksets)
    with pytest.raises(RunError, match="bad under chat: the agent crashed"):
        run.run()
    assert {outcome.identity.taskset for _, outcome, _ in run.trained()} == {"sound"}


def test_a_tool_that_only_some_rollouts_call_is_found_out_too():
    run = Struck("generate", lambda job: member(job) == 0 and TYPO, 100)
    with pytest.raises(RunError, match="the tool 'buy' has never returned"):
        run.run()
    assert not run.plans


@modes
@pytest.mark.parametrize(
    "strike",
    [
        lambda job: REFUSAL,
        lambda job: FLOOR,
        lambda job: member(job) and CRASH,
        lambda job: TYPO | {"tools_returned": ("buy",) * (member(job) == 3 and parity(job))},
    ],
    ids=["refusals", "floors", "some crashes", "a tool that sometimes returns"],
)
def test_a_weak_model_stops_nothing_and_escapes_nothing(mode, strike):
    run = Struck(mode, strike).finish()
    assert len(run.trained()) == {"eval": 0, "generate": 80, "serve": 48}[mode]


@pytest.mark.parametrize("bug", [CRASH, BROKEN], ids=["crash", "grader"])
def test_a_few_broken_tasks_stop_nothing_though_they_end_first(bug):
    def broken(job):
        return int(job.group.task.answer) % 10 == 0

    def seconds(job):
        return 1 if broken(job) else 50

    run = Struck("generate", lambda job: broken(job) and bug, 200, seconds=seconds, run={"concurrency": 800}).finish()
    struck = sum(map(broken, run.started))
    assert struck >= 32 and len(run.trained()) == 800 - struck * (bug is BROKEN)


def test_a_lone_crash_is_sharded_and_max_failed_of_1_lets_any_number_be():
    assert len(Struck("generate", lambda job: CRASH, 1, run={"group_size": 1}).finish().trained()) == 1
    assert len(Struck("generate", lambda job: CRASH, run={"max_failed": 1}).finish().trained()) == 80


def test_the_first_spent_account_stops_the_run():
    spent = {"status": "failed", "reward": None, "error": "account: no credit is left", "component": "account"}
    run = Struck("eval", lambda job: member(job) == 1 and spent, run={"max_failed": 1, "concurrency": 4})
    with pytest.raises(RunError, match="account: no credit is left"):
        run.run()
    assert len(run.started) == 4


def test_serve_draws_a_task_no_more_once_it_is_set_aside_and_the_summary_names_it():
    run = Struck("serve", lambda job: parity(job) and BROKEN, 8, serve={"steps": 40, "max_staleness": 0}).finish()
    broken = [job.group.task.id for job in run.started if parity(job) and member(job) == 0]
    assert len(broken) == len(set(broken)) > 0
    named = {task["task_id"]: task["evidence"] for task in run.run_state.summary()["set_aside"]}
    assert named == dict.fromkeys(broken, "so did others")


@modes
@pytest.mark.parametrize("bug", [TYPO, CRASH], ids=["tool", "crash"])
def test_a_resume_runs_the_struck_rollouts_again_and_never_shards_them(tmp_path, mode, bug):
    for _ in range(2):
        with pytest.raises(RunError, match="looks like a bug"):
            (run := Struck(mode, lambda job: bug, 8, tmp_path)).run()
        assert not run.plans
    interrupted = Struck(mode, lambda job: None, 8, tmp_path, run={"concurrency": 4}).run(until=2)
    mended = Struck(mode, lambda job: None, 8, tmp_path).finish()
    assert all(not outcome.mishaps for run in (interrupted, mended) for _, outcome, _ in run.trained())
    summary = mended.run_state.summary()
    assert (summary["mean_reward"], summary["mishap_causes"]) == (1.5, [])
    assert summary["scored"] == (48 if mode == "serve" else 32)
    assert not Struck(mode, lambda job: None, 8, tmp_path).finish().started


def test_a_resume_that_meets_all_the_broken_tasks_at_once_goes_on(tmp_path):
    for _ in range(2):
        run = Struck("eval", lambda job: parity(job) and BROKEN, 40, tmp_path).finish()
    assert len(run.started) > 32 and all(map(parity, run.started))


@pytest.mark.parametrize("mode", ["eval", "generate"])
def test_a_resume_counts_the_same_mishaps_and_drops(tmp_path, mode):
    def strike(job):
        return FLOOR if parity(job) else member(job) == 0 and CRASH

    first, second = (Struck(mode, strike, 8, tmp_path, serve={"drop_equal_rewards": True}).finish() for _ in range(2))
    summary, floors = second.run_state.summary(), sum(map(parity, first.started))
    assert not second.started and floors and summary["mishaps"]["floor"] == floors
    assert summary["mishaps"] == first.run_state.summary()["mishaps"] and second.fates() == first.fates()
    assert mode == "eval" or second.fates()["equal_rewards"] == floors


def test_only_so_many_causes_are_kept_but_all_are_counted():
    run = Struck("eval", lambda job: {"mishaps": (Mishap("crash", job.identity.trace_id, "x" * 10**5),)}).finish()
    summary = run.run_state.summary()
    assert (summary["mishaps"]["crash"], len(summary["mishap_causes"])) == (80, 20) and len(str(summary)) < 10**5


NO_IMAGE = {"status": "failed", "reward": None, "component": "image", "retry": False}
NO_IMAGE |= {"error": "image: no access", "blame": Blame("task", "image: no access")}


@modes
def test_missing_images_at_the_start_do_not_stop_the_run(mode):
    def strike(job):
        return NO_IMAGE if tasks.setdefault(job.identity.task_id, len(tasks)) < 150 else None

    tasks = {}
    run = Struck(mode, strike, count=170)
    run.finish()
    assert run.run_state.summary()["broken_tasks"] == 150 and run.run_state.summary()["scored"] >= 12 * 4


@modes
@pytest.mark.parametrize(("count", "working"), [(20, 0), (400, 0), (400, 5)])
def test_a_registry_that_refuses_everything_stops_the_run_with_its_cause(mode, count, working):
    def strike(job):
        return NO_IMAGE if tasks.setdefault(job.identity.task_id, len(tasks)) >= working else None

    tasks = {}
    with pytest.raises(RunError, match="image: no access"):
        Struck(mode, strike, count=count).run()
    assert len(tasks) < 300


def test_a_resume_that_brings_all_the_missing_images_together_is_not_stopped(tmp_path):
    for _ in range(2):
        run = Struck("eval", lambda job: parity(job) and NO_IMAGE, count=500, folder=tmp_path, run={"group_size": 1})
        run.finish()
        assert run.run_state.summary()["broken_tasks"] > 200
