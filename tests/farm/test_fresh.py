import asyncio

import pytest

from rollout_farm.errors import ConfigError, RunError, StorageError
from rollout_farm.farm.resume.fresh import MOVING_TO, set_aside
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.reader import open_run
from tests.store.runs import RunBuilder, identity, one_turn


def fill(folder):
    builder = RunBuilder(folder)
    builder.shard(0, [builder.store(identity("a"), one_turn())])
    folder.put("notes/mine.txt", b"the user's own")
    return contents(folder)


def contents(folder):
    return {path: folder.get(path) for path in folder.list() if not path.startswith("lease/")}


async def test_each_run_is_moved_whole_to_a_place_of_its_own(run_folder, tmp_path):
    places = {}
    for _ in range(2):
        before = fill(run_folder)
        places[await set_aside(run_folder.uri, tmp_path)] = before
        assert run_folder.list() == []
    assert len(places) == 2
    for place, before in places.items():
        assert place.startswith(f"{run_folder.uri}-old-") and contents(RunFolder(place)) == before
        assert audit(open_run(place)).problems == []


@pytest.mark.parametrize("run_folder", [pytest.param("s3", marks=pytest.mark.heavy)], indirect=True)
async def test_a_move_that_was_interrupted_is_finished(run_folder, tmp_path, monkeypatch):
    before, move = fill(run_folder), RunFolder.move

    def failing(self, path, to):
        if "/scores/" in path:
            raise StorageError("the network is down")
        move(self, path, to)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(RunFolder, "move", failing)
        await set_aside(run_folder.uri, tmp_path)
    assert MOVING_TO in read_manifest(run_folder)
    assert contents(RunFolder(await set_aside(run_folder.uri, tmp_path))) == before


@pytest.mark.heavy
async def test_a_live_run_is_not_moved(tmp_path):
    before = fill(folder := RunFolder(tmp_path / "run"))
    async with Lease(folder, beat_seconds=0.05):
        await asyncio.sleep(0.1)
        with pytest.raises(RunError, match="another driver"):
            await set_aside(folder.uri, tmp_path)
    assert contents(folder) == before


async def test_only_a_run_is_moved(tmp_path):
    folder = RunFolder(tmp_path / "run")
    assert await set_aside(folder.uri, tmp_path) is None
    folder.put("thesis.txt", b"")
    assert (await set_aside(folder.uri, tmp_path), folder.list()) == (None, ["thesis.txt"])
    folder.put("run.json", b'{"of": "another program"}')
    with pytest.raises(StorageError, match="did not write it"):
        await set_aside(folder.uri, tmp_path)

    fill(folder)
    with pytest.raises(ConfigError, match="it holds the config"):
        await set_aside(folder.uri, folder.local)
    fill(RunFolder(folder.local / "second"))
    with pytest.raises(ConfigError, match="it holds another run, second"):
        await set_aside(folder.uri, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
