import asyncio
import pickle
import shutil
import signal
import subprocess
import sys

import pytest

from rollout_farm.errors import RunError, StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease

KILLED_DRIVER = """
import asyncio, signal, sys
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease

async def main():
    async with Lease(RunFolder(sys.argv[1])):
        signal.raise_signal(signal.SIGKILL)

asyncio.run(main())
"""


@pytest.mark.heavy
async def test_a_second_driver_is_refused_while_the_first_lives(run_folder):
    async with Lease(run_folder, beat_seconds=0.05):
        with pytest.raises(RunError, match=r"another driver .* is running"):
            async with Lease(run_folder, beat_seconds=2):
                pass


async def test_there_is_no_wait_after_a_clean_exit(run_folder):
    for _ in range(2):
        async with Lease(run_folder, beat_seconds=3600):
            pass
    assert len(run_folder.list("lease")) == 2


@pytest.mark.heavy
async def test_one_of_two_drivers_takes_over_from_a_killed_one(tmp_path):
    killed = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", KILLED_DRIVER, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    leases = [Lease(RunFolder(tmp_path), beat_seconds=0.1) for _ in range(2)]
    results = await asyncio.gather(*(lease.__aenter__() for lease in leases), return_exceptions=True)
    assert {type(result) for result in results} == {Lease, RunError}
    await next(result for result in results if result in leases).__aexit__()


@pytest.mark.parametrize("replaced", [False, True])
async def test_nothing_is_written_to_a_folder_that_was_deleted_or_replaced(run_folder, replaced):
    plain = RunFolder(run_folder.uri)
    async with Lease(run_folder, beat_seconds=3600):
        actors = pickle.loads(pickle.dumps(run_folder))
        actors.put("scores/a", b"")
        for path in plain.list():
            plain.delete(path)
        if plain.local:
            shutil.rmtree(plain.local)
        if replaced:
            async with Lease(plain):
                plain.put("scores/b", b"")
        before = plain.list()
        for folder in (run_folder, actors):
            for write in (folder.put, folder.create):
                with pytest.raises(StorageError, match="was deleted or replaced"):
                    write("scores/c", b"")
            with pytest.raises(StorageError, match="was deleted or replaced"), folder.writing("scores/c"):
                pass
            with pytest.raises(StorageError, match="was deleted or replaced"):
                folder.delete("scores/b")
    assert plain.list() == before
    assert not plain.local or plain.local.exists() == replaced


@pytest.mark.heavy
async def test_a_driver_follows_one_of_its_own_job_at_once_and_stops_its_actors_writing(run_folder):
    async with Lease(run_folder, beat_seconds=0.05, job="one"):
        actors = pickle.loads(pickle.dumps(run_folder))
        with pytest.raises(RunError, match="another driver"):
            await Lease(RunFolder(run_folder.uri), beat_seconds=2, job="other").__aenter__()
        actors.put("scores/a", b"")
        async with Lease(RunFolder(run_folder.uri), beat_seconds=3600, job="one"):
            with pytest.raises(StorageError):
                actors.put("scores/b", b"")
