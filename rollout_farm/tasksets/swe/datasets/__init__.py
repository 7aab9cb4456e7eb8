"""One module for each data set: how its rows are known and read, and how its makers run their tests."""

from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe.datasets import multi_swe, plain, r2e_gym, rebench_v2, scale_swe, swe_bench, swe_smith
from rollout_farm.tasksets.swe.grading import GradedTask
from rollout_farm.tasksets.swe.instance import Options

# The first that knows a row takes it.
_DATASETS = (multi_swe, r2e_gym, swe_smith, scale_swe, rebench_v2, swe_bench)


def task_of(row: Row, options: Options) -> GradedTask:
    dataset = next((dataset for dataset in _DATASETS if dataset.knows(row)), plain)
    task: GradedTask = dataset.task_of(row, options)
    return task
