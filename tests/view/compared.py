"""Stored runs with the rewards that a test of a comparison needs."""

from rollout_farm.store.manifest import write_summary
from rollout_farm.trace.outcome import Identity, Outcome
from tests.view.runs import Writer

# Student's own data, the hours of sleep that ten patients gained from two drugs. R's `t.test` gives the intervals.
DRUG_1 = (0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0)
DRUG_2 = (1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4)


def groups(rewards, taskset="sums", harness="chat", round=0, edited=()):
    """For each task from 0: a reward, or a list of them. None is a failure, and an empty list a missing task."""
    for task, own in enumerate(rewards):
        group, digest = f"{taskset}.{harness}.{task}-{round}", "edited" if task in edited else "digest"
        for at, reward in enumerate(own if isinstance(own, list) else [own]):
            who = Identity(f"{group}-{at}.1", f"{group}-{at}", 1, group, str(task), digest, taskset, harness)
            failure = Outcome(who, "failed", error="sandbox: it is gone", component="sandbox")
            yield failure if reward is None else Outcome(who, "scored", reward), None


def stored(path, *parts, dollars=None, **manifest):
    """A finished run. `dollars` is by harness, and each part is from `groups`."""
    writer = Writer(path, **manifest)
    for part in parts:
        writer.commit(list(part))
    summary = {"state": "finished", "spent": {"calls": 1, "tokens": 1}}
    if dollars:
        summary["spent"]["dollars"] = sum(dollars.values())
        rows = ({"harness": harness, "dollars": amount} for harness, amount in dollars.items())
        summary["spent_on"] = [{"taskset": "sums", "model": "big"} | row for row in rows]
    write_summary(writer.folder, summary)
    return writer


def trained(path):
    """Its held-out "sums" score 0.25 at version 0 and 0.75 at 10, and the evaluation of 20 has just begun."""
    parts = [groups([0, 0, 0, 1], round=0), groups([1, 0, 1, 1], round=10), groups([0], round=20)]
    parts += [groups([[0, 0], [0, 1]], "train", round=0), groups([[1, 1]], "train", round=1)]
    return stored(path, *parts, dollars={"chat": 900}, command="serve", config={"held_out": [{"id": "sums"}]})
