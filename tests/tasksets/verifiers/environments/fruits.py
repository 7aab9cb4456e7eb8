"""An environment from when a row's `task` was free text."""

import verifiers as vf
from datasets import Dataset


def load_environment():
    def named(completion, task, state, info):
        return float(task == state["task"] == completion[-1]["content"] and info["task"] == "naming")

    rows = Dataset.from_list([{"question": "Say plum.", "task": "plum", "info": {"task": "naming"}}])
    return vf.SingleTurnEnv(dataset=rows, rubric=vf.Rubric(funcs=[named]))
