import asyncio
import subprocess
import sys

import pytest

from rollout_farm.cli.status import print_status
from rollout_farm.errors import ConfigError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.format import encode_record
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import write_manifest, write_summary
from rollout_farm.store.status import read_status, write_status

PROGRESS = {"planned": 20, "finished": 3, "failed": 0, "mean_reward": 0.5, "running": 0, "workers": 0, "proxies": 1}
PROGRESS |= {"steps": 0, "version": 0, "waiting_for": "workers", "stages": {"queued": 5}}
STANDS_STILL = """
import asyncio, ctypes, sys
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease

async def main():
    async with Lease(RunFolder(sys.argv[1]), 0.1) as lease:
        with lease.kept_from_outside():
            ctypes.PyDLL(None).write(1, b"\\n", 1)
            ctypes.PyDLL(None).pause()  # It keeps the GIL, as Ray does.

sys.setswitchinterval(1000)
asyncio.run(main())
"""


async def test_a_run_is_running_while_its_lease_beats(run_folder, capsys):
    write_manifest(run_folder, {"command": "eval"})
    write_summary(run_folder, {"state": "finished"})
    write_status(run_folder, "an earlier driver", {"state": "finished", "progress": PROGRESS})
    async with Lease(run_folder, 0.1) as lease:
        found = await asyncio.to_thread(read_status, run_folder, 120)
        assert (found["state"], found["progress"]) == ("running", None)
        write_status(run_folder, lease.holder, {"state": "running", "progress": PROGRESS})
        print_status(await asyncio.to_thread(read_status, run_folder, 120), run_folder.uri)
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "5 queued, 0 being stored, 12 not begun",
        "waiting for workers",
    ]


@pytest.mark.parametrize("released", [False, True])
def test_a_driver_that_left_without_a_last_word_is_dead(run_folder, released, capsys):
    write_manifest(run_folder, {"command": "eval"})
    write_summary(run_folder, {"state": "running"})
    write_status(run_folder, "gone", {"state": "running", "progress": PROGRESS | {"running": 4}})
    run_folder.put("lease/000000.json", encode_record({"holder": "gone", "host": "node-7", "released": released}))
    print_status(read_status(run_folder, 0.3), run_folder.uri)
    said = capsys.readouterr().out
    assert said.startswith("dead: the driver of `eval` on node-7") and "3 of 20" in said
    assert "running" not in said and "waiting" not in said


async def test_a_run_without_a_status_file_is_as_its_summary_says(tmp_path):
    write_manifest(folder := RunFolder(tmp_path), {"command": "rescore"})
    async with Lease(folder):
        write_summary(folder, {"state": "stopped"})
    assert read_status(folder)["state"] == "stopped"


def test_what_is_not_a_run_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="is not a run"):
        read_status(RunFolder(tmp_path / "nothing"))


@pytest.mark.heavy
def test_a_driver_whose_threads_all_stand_still_is_running_until_it_is_killed(tmp_path):
    write_manifest(folder := RunFolder(tmp_path), {"command": "eval"})
    command = [sys.executable, "-c", STANDS_STILL, str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as driver:
        try:
            driver.stdout.readline()
            assert read_status(folder, 120)["state"] == "running"
        finally:
            driver.kill()
        driver.stdout.read()  # The lease's keeper has this pipe open too, until it ends.
    assert read_status(folder, 0.3)["state"] == "dead"
