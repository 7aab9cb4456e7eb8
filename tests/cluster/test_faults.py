"""Parts of a run die, hang or stall. The fixture also checks that each test leaves nothing behind."""

import shutil
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from benchmarks.chaos import CONCURRENCY, WEIGHTS, chaos
from benchmarks.local_cluster import kill, until
from rollout_farm import Feed, open_run
from tests.needs import need

pytestmark = pytest.mark.heavy
BASH = [{"id": "bash"}]


def failures(run):
    return Counter(outcome.component for outcome in run.outcomes() if outcome.status == "failed")


def caller(cluster, run, old):
    """Waits until calls reach a replica that is not among the `old`, and gives it."""

    def find():
        pids = {call["pid"] for call in run.notes("calls")}
        return next((each for each in cluster.processes("replica") if each.pid in pids and each not in old), None)

    return run.until(find, "calls to a new replica")


def test_a_replica_that_dies_or_hangs_restarts_and_no_agent_notices(cluster, on_cluster):
    run, old = on_cluster(2, model={"hang_timeout": 6}), []
    run.hold()
    run.start()
    faults = (
        lambda replica: replica.kill(),
        lambda replica: replica.suspend(),
        lambda replica: kill(cluster.processes("inference actor")),
    )
    for fault in faults:
        old.append(caller(cluster, run, old))
        fault(old[-1])
    caller(cluster, run, old)
    run.until(lambda: len(cluster.processes("replica")) == 1, "the old replicas to be gone")
    run.release()
    run.wait()
    run.check()
    assert len(run.notes("attempts")) == 4
    assert "was killed by signal 9" in run.log and "hung: it made no progress" in run.log


def test_a_restarted_replica_serves_only_with_the_current_weights(cluster, on_cluster, tmp_path):
    from safetensors.numpy import save_file

    save_file({"weight": np.zeros(2, np.float32)}, tmp_path / "model.safetensors")
    run = on_cluster(2, model={"replicas": 2}, serve={"steps": 3, "max_staleness": 0})
    run.start(command="serve")
    feed = Feed(run.output, timeout=240)
    feed.step(0)
    run.hold()
    feed.publish(1, tmp_path)
    run.until(lambda: any(call["salt"] == "policy-1" for call in run.notes("calls")), "calls under version 1")
    kill(old := cluster.processes("replica"))
    caller(cluster, run, old)
    run.release()
    feed.step(1)
    # Replicas that die just as weights arrive are no reason to refuse the weights.
    for replica in (old := cluster.processes("replica")):
        replica.suspend()
    feed.publish(2, tmp_path, wait=False)
    time.sleep(1)
    kill(old)
    feed.wait_for_weights()
    run.wait()
    # These versions are the labels that the engine itself gave to the tokens.
    versions = Counter((each.receipt.policy_start, each.receipt.policy_end) for each in run.outcomes())
    assert versions == {(0, 0): 4, (1, 1): 4, (2, 2): 4}
    assert not any(outcome.receipt.untrainable for outcome in run.outcomes())


def test_an_engine_that_is_dead_for_good_stops_the_run(cluster, on_cluster, tmp_path):
    run = on_cluster(2)
    script = shutil.copy(run.folder / "known_tasks.py", tmp_path)
    run.hold()
    run.start(f"model.args=['--script', '{script}:script']")
    replica = caller(cluster, run, [])
    (tmp_path / "known_tasks.py").write_text("raise SystemExit('the GPU has fallen off the bus')")
    replica.kill()
    run.wait(1)
    assert "no replica is left" in run.log and "fallen off the bus" in run.log.rpartition("no replica is left")[2]
    assert run.scored() == []


def test_a_blocked_actor_is_replaced_only_after_its_timeout(cluster, on_cluster):
    run = on_cluster(2, harnesses=BASH, workers={"silence_timeout": 20})
    run.hold()
    run.start()
    run.until(lambda: len(run.notes("calls")) == 4, "every rollout")
    (worker,) = cluster.processes("sandbox actor")
    worker.suspend()
    time.sleep(5)
    worker.resume()
    time.sleep(2)
    assert "has died" not in run.log and cluster.processes("sandbox actor") == [worker]

    worker.suspend()
    run.until(lambda: len(run.notes("attempts")) == 8, "new attempts")
    with suppress(Exception):
        worker.resume()  # If it has outlived its replacement, whatever it now finishes must not count.
    run.release()
    run.wait()
    run.check()
    assert failures(run) == {"worker": 4} and "it stopped answering" in run.log


def test_rollouts_run_again_when_their_proxy_actor_or_node_dies(cluster, on_cluster):
    run = on_cluster(2, harnesses=BASH, run={"attempts": 9})
    run.hold()
    run.start()

    def running_again(times):
        run.until(lambda: len(run.notes("calls")) >= 4 * times, "another attempt of each rollout")
        return set((cluster.home / "tmp").glob("rollout-farm.*"))

    running_again(1)
    kill(cluster.processes("proxy"))
    sandboxes = running_again(2)
    assert failures(run) == {"proxy": 4} and len(sandboxes) == 4
    kill(cluster.processes("sandbox actor"))
    run.until(lambda: not any(folder.exists() for folder in sandboxes), "the dead actor's sandboxes to be reaped")
    running_again(3)
    assert failures(run) == {"proxy": 4, "worker": 4}

    node = run.notes("attempts")[-1]["node"]
    cluster.kill_node(node)
    try:
        run.until(lambda: run.notes("attempts")[-1]["node"] != node, "the work to move")
        # A shard writer dies with a step in its hands.
        for writer in (writers := run.until(lambda: cluster.processes("shard writer"), "a writer")):
            writer.suspend()
        run.release()
        run.until(lambda: any(commit.planned for commit in run.commits()), "a step")
        assert open_run(run.output).steps == []
        kill(writers)
        run.wait()
    finally:
        cluster.replace_node(node)
    run.check()
    assert "Traceback" not in run.log


def test_rollouts_go_on_from_their_last_turn_when_their_proxy_or_actor_dies(cluster, on_cluster):
    run = on_cluster(1, harnesses=BASH, run={"attempts": 1})
    run.hold("second")
    run.start()
    run.until(lambda: len(run.notes("calls")) == 4 and len(list(open_run(run.output).running())) == 2, "durable turns")
    for calls, part in ((6, "proxy"), (8, "sandbox actor")):
        kill(cluster.processes(part))
        run.until(lambda calls=calls: len(run.notes("calls")) >= calls, "the second turns again")
    run.release()
    run.wait()
    run.check()
    stored = open_run(run.output)
    assert (stored.summary["resumed"], stored.summary["spent"]["calls"], len(run.notes("calls"))) == (2, 4, 8)
    assert stored.folder.list("turns") == []


def test_a_killed_driver_resumes_to_the_same_samples_as_an_uninterrupted_run(cluster, on_cluster):
    sections = {"harnesses": BASH, "run": {"concurrency": 4}, "shards": {"groups_per_step": 3}}
    whole, run = on_cluster(12, **sections), on_cluster(12, **sections)
    whole.start()
    whole.wait()
    order = list(dict.fromkeys(note["task"] for note in whole.notes("attempts")))
    run.hold(*order[4:])
    run.start()
    # Three groups are in a step, one waits for the next, two are running and six are queued.
    run.until(lambda: len(run.scored()) >= 6 and len(run.notes("attempts")) == len(run.scored()) + 4, "a standstill")
    run.until(lambda: any(commit.planned for commit in run.commits()), "a step")
    run.kill()
    until(lambda: not cluster.processes("replica") + cluster.processes("sandbox actor"), "its actors to end")
    done, begun = len(run.scored()), len(run.notes("attempts"))

    run.release()
    run.start("run.concurrency=8")
    run.wait()
    run.check()
    assert run.samples() == whole.samples()
    assert len(run.notes("attempts")) - begun == 24 - done


def test_a_full_disk_stops_the_run_with_the_reason_and_it_resumes(cluster, on_cluster):
    need(cluster.small_disk, "the right to mount")
    run = on_cluster(6, run={"output": str(cluster.small_disk / "run"), "attempts": 1})
    run.hold(0, 1)
    run.start()
    run.until(lambda: len(run.scored()) == 8 and len(open_run(run.output).steps) == 2, "all but the held tasks")
    ballast = cluster.small_disk / "ballast"
    with ballast.open("wb", buffering=0) as file:
        for _ in range(3):  # The lease and the summary free a page now and then.
            with suppress(OSError):
                while file.write(bytes(4096)):
                    pass
            time.sleep(0.3)
    run.release()
    run.wait(1)
    assert "error: cannot write" in run.log and "No space left on device" in run.log and "Traceback" not in run.log

    ballast.unlink()
    run.start()
    run.wait()
    run.check()
    assert failures(run) == {}


def test_a_slow_disk_holds_admission_by_bytes(moody):
    """A trace here has over 100,000 tokens, which is at least 0.4 MB."""
    run = moody(16, taskset={"padding": 100_000}, workers={"max_unwritten_mb": 2}, run={"concurrency": 4})
    run.hold("disk")
    run.start()
    run.until(lambda: len(run.notes("calls")) > 4, "a second round of rollouts")
    calls = 0
    while calls != (calls := len(run.notes("calls"))):
        time.sleep(4)
    assert calls <= 2 / 0.4 + 1 + 4 and run.outcomes() == []
    run.release()
    run.wait()
    run.check()
    assert min(outcome.receipt.branch_tokens[0] for outcome in run.outcomes()) > 100_000


def test_nothing_is_lost_when_each_kind_of_part_is_killed(cluster, tmp_path, model_folder):
    figures = chaos(cluster, "ab", tmp_path, model_folder, len(WEIGHTS), seed=0, turns=12)
    assert figures["kills"] == dict.fromkeys(WEIGHTS, 1)
    assert figures["resumed"] > 0 and figures["started afresh"] == {}
    # A kill may cost each rollout the reply that was on its way.
    lost = CONCURRENCY * len(WEIGHTS)
    assert (
        figures["calls needed"]
        <= figures["calls in spent"]
        <= figures["calls answered"]
        <= figures["calls needed"] + lost
    )
