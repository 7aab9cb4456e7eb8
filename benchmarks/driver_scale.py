"""The driver's peak memory and CPU per rollout, in a run and in one ten times as long.

    python -m benchmarks.driver_scale --rollouts 10000

Each is a whole `generate` on the embedded Ray, with a scripted engine. `--hollow` is far cheaper: see hollow_tasks.py.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.known_run import KnownRun
from rollout_farm import open_run
from rollout_farm.testing.model_folder import write_model_folder

MOST = {"peak MB": 1.5, "CPU ms per rollout": 1.2, "CPU ms per rollout, after the first commit": 1.2}
_GROUP_SIZE = 8


def measure(root, model_folder, hollow, rollouts):
    taskset = f"{Path(__file__).with_name('hollow_tasks.py')}:Hollow" if hollow else "known_tasks.py:Known"
    run = KnownRun(
        root,
        model_folder,
        {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
        rollouts // _GROUP_SIZE,
        model={"gpus": 0, "env": {}},
        tasksets=[{"id": taskset, "count": rollouts // _GROUP_SIZE}],
        run={"group_size": _GROUP_SIZE, "concurrency": 64},
        shards={"groups_per_step": 32},
    )
    started = time.monotonic()
    run.start()
    try:
        driver = psutil.Process(run.driver.pid)
        run.until(Path(run.output, "commits").exists, "the first commit")
        early, start_up = len(run.outcomes()), _cpu_seconds(driver)
        # Until it is waited for, a process keeps its totals. Its memory is gone by then, so that is sampled.
        peak = 0
        while driver.status() != psutil.STATUS_ZOMBIE:
            peak = max(peak, _peak_bytes(driver))
            time.sleep(0.5)
        cpu = _cpu_seconds(driver)
        run.wait()
    finally:
        run.kill()
    summary = open_run(run.output).summary
    assert summary["scored"] == sum(step["samples"] for step in summary["steps"]) == rollouts
    return {
        "rollouts": rollouts,
        "seconds": round(time.monotonic() - started),
        "commits": len(run.commits()),
        "peak MB": round(peak / 2**20, 1),
        "CPU ms per rollout": round(1000 * cpu / rollouts, 4),
        "CPU ms per rollout, after the first commit": round(1000 * (cpu - start_up) / (rollouts - early), 4),
    }


def _cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def _peak_bytes(process):
    """Linux's high-water mark of resident memory."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rollouts", type=int, default=10_000, help=f"of the shorter run; a multiple of {_GROUP_SIZE}")
    parser.add_argument("--hollow", action="store_true", help="leave out the work that the driver never sees")
    flags, figures = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        model_folder = write_model_folder(Path(name, "model"))
        for count in (flags.rollouts, 10 * flags.rollouts):
            figures.append(measure(Path(name, str(count)), model_folder, flags.hollow, count))
            print(json.dumps(figures[-1]), flush=True)
    ratios = {key: round(figures[1][key] / figures[0][key], 2) for key in MOST}
    print(json.dumps({"ratios": ratios}))
    sys.exit(any(ratios[key] >= most for key, most in MOST.items()))


if __name__ == "__main__":
    main()
