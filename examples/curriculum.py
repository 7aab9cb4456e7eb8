"""Chooses the tasks of train_grpo.py, when that is run with `serve.tasks=requested`.

It asks most for the kinds of sum that the model gets right half of the time, since a group teaches only if its members
differ. Halfway through, it adds a harder taskset to the running farm.
"""

import random
from collections import Counter

from rollout_farm.tasksets.arithmetic import Arithmetic

HARDER = {"id": "arithmetic", "digits": 2, "operations": ["+"], "count": 200, "system_prompt": "Be brief."}
STEPS_AHEAD = 2
"""The farm samples one step while the trainer learns from the one before."""


class Curriculum:
    def __init__(self, feed):
        self.feed, self.config = feed, feed.run.config
        self.chance = random.Random(0)
        self.tasks, self.tries, self.wins = [], Counter(), Counter()
        self.add("arithmetic", self.config["tasksets"][0])
        for step in range(STEPS_AHEAD):
            self.request(step)

    def learn_from(self, step):
        """Note how a step went, and ask for the next that has not been asked for."""
        for group in step.requested():
            for samples in filter(None, group.rollouts):
                self.tries[kind_of(group.taskset, group.task_id)] += 1
                self.wins[kind_of(group.taskset, group.task_id)] += samples[-1]["reward"]
        self.request(step.number + STEPS_AHEAD)

    def request(self, step):
        if step >= (steps := self.config["serve"]["steps"]):
            return
        if step == steps // 2:
            self.feed.change({"tasksets.harder": HARDER}, step)
            self.add("harder", HARDER)
        weights = [self.promise(kind_of(*task)) for task in self.tasks]
        tasksets, ids = zip(
            *self.chance.choices(self.tasks, weights, k=self.config["shards"]["groups_per_step"]), strict=True
        )
        print(f"step {step}: asking for {', '.join(ids)}", flush=True)
        self.feed.request(step, ids, tasksets)

    def add(self, taskset, settings):
        sums = Arithmetic(**{key: settings[key] for key in ("digits", "operations", "count")})
        self.tasks += [(taskset, task.id) for task in sums.tasks()]

    def promise(self, kind):
        rate = (self.wins[kind] + 1) / (self.tries[kind] + 2)
        return rate * (1 - rate)


def kind_of(taskset, task_id):
    return taskset, task_id.strip("0123456789")
