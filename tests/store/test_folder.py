import os
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest, read_summary, write_manifest, write_summary


def test_files_are_put_replaced_listed_and_deleted(run_folder):
    assert run_folder.get("a/b") is None
    assert run_folder.content("a/b") is run_folder.content("a/b", sparse=True) is None
    assert run_folder.list("a") == []
    for path in ("a/c/d", "a/b", "ab/e"):
        run_folder.put(path, b"old")
    run_folder.put("a/b", b"new")
    assert pickle.loads(pickle.dumps(run_folder)).get("a/b") == b"new"
    assert run_folder.list("a") == run_folder.list("a/") == ["a/b", "a/c/d"]
    run_folder.delete("a/b")
    run_folder.delete("a/b")
    assert run_folder.list("") == ["a/c/d", "ab/e"]
    run_folder.move("ab/e", "f/g")
    assert (run_folder.list(""), run_folder.get("f/g")) == (["a/c/d", "f/g"], b"old")


def test_one_of_many_creators_wins(run_folder):
    with ThreadPoolExecutor(3) as pool:
        won = list(pool.map(lambda number: run_folder.create("commits/0", bytes([number])), range(3)))
    assert won.count(True) == 1
    assert run_folder.get("commits/0") == bytes([won.index(True)])


def test_a_large_file_appears_whole_or_not_at_all(run_folder):
    data = os.urandom(11 * 2**20)
    with pytest.raises(KeyError), run_folder.writing("big") as file:
        file.write(data)
        raise KeyError
    with run_folder.writing("big") as file:
        file.write(data)
        assert run_folder.list("") == []
    assert run_folder.content("big").to_pybytes() == data
    source = run_folder.content("big", sparse=True)
    assert [bytes(source[at : at + 9]) for at in (5, len(data) - 9)] == [data[5:14], data[-9:]]


def test_a_disk_that_takes_no_more_is_reported_and_keeps_the_old_file(tmp_path):
    folder = RunFolder(tmp_path)
    folder.put("file", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StorageError, match=f"cannot write {tmp_path}/file: File too large"):
            folder.put("file", bytes(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("file", b"old")]


def test_a_file_in_a_folders_place_is_a_fault_and_not_a_taken_name(tmp_path):
    (tmp_path / "commits").touch()
    with pytest.raises(StorageError, match="cannot write"):
        RunFolder(tmp_path).create("commits/0", b"")


@pytest.mark.heavy
def test_wrong_credentials_are_reported_in_one_line(s3, monkeypatch):
    for name, value in (s3.env | {"AWS_SECRET_ACCESS_KEY": "mistyped"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match=r"cannot write s3://runs/x/file: .*403") as caught:
        RunFolder(f"{s3.uri}/x").put("file", b"")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("uri", ["", "ftp://place/run", "s3://", "s3:///run"])
def test_a_place_that_cannot_hold_a_run_is_refused(uri):
    with pytest.raises(ConfigError, match="s3://BUCKET/PATH"):
        RunFolder(uri)


def test_manifest_and_summary_carry_the_format(run_folder):
    assert read_manifest(run_folder) is read_summary(run_folder) is None
    write_manifest(run_folder, {"config": {"limit": None}})
    write_summary(run_folder, {"scored": 3})
    assert read_manifest(run_folder) == {"config": {"limit": None}, "format": 1}
    assert read_summary(run_folder) == {"scored": 3, "format": 1}


@pytest.mark.parametrize(
    ("data", "problem"), [(b'{"format": 3}', "format 3.*upgrade"), (b"[]", "no format"), (b'{"for', "damaged")]
)
def test_a_manifest_that_we_cannot_read_is_refused(tmp_path, data, problem):
    (tmp_path / "run.json").write_bytes(data)
    with pytest.raises(StorageError, match=f"run.json.*{problem}"):
        read_manifest(RunFolder(tmp_path))
