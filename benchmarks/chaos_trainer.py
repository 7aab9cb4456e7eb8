"""The trainer of the chaos run. It requests every step, changes a setting now and then, and publishes weights.

    python -m benchmarks.chaos_trainer RUN FOLDER STEPS

Started again, it goes on from the last step that it noted in FOLDER, and repeats whatever it had asked for since.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from rollout_farm import Feed

GROUPS_PER_STEP = 2
_STEPS_AHEAD = 3
_STEPS_PER_CHANGE = 2


def tasks_of(step, steps):
    """From the last task to the first, which is not how the farm would choose."""
    return [str(GROUPS_PER_STEP * (steps - step) - 1 - at) for at in range(GROUPS_PER_STEP)]


def temperature_of(step):
    return 1 - step // _STEPS_PER_CHANGE % 4 / 8


def train(output, folder, steps):
    feed, first = Feed(output, None, timeout=900, grace=900), len(list(folder.glob("trained-*")))
    if not first:
        save_file({"weight": np.zeros(2, np.float32)}, folder / "model.safetensors")
    asked = first
    for step in range(first, steps):
        while asked < min(step + _STEPS_AHEAD, steps):
            if asked and asked % _STEPS_PER_CHANGE == 0:
                feed.change({"sampling.temperature": temperature_of(asked)}, asked)
            feed.request(asked, tasks_of(asked, steps))
            asked += 1
        feed.step(step)
        feed.publish(step + 1, folder)
        (folder / f"trained-{step}").touch()


def check(output, steps):
    """Each step holds what was requested, sampled under the settings that were asked for."""
    for step in Feed(output, None).steps():
        groups = step.requested()
        assert [group.task_id for group in groups] == tasks_of(step.number, steps), (
            f"step {step.number} is not as asked"
        )
        found = {span["temperature"] for spans in step.samples["spans"].to_pylist() for span in spans} - {None}
        assert found == {temperature_of(step.number)}, f"step {step.number} was sampled at {found}"


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
