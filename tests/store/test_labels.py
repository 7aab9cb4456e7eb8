from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.labels import Label, Labels, add_label, copy_labels, read_labels


def test_labels_given_at_once_are_all_kept_and_the_latest_stands(run_folder):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: add_label(run_folder, Label(f"t{number}", "good")), range(8)))
    # An earlier clock does not make it the earlier label.
    add_label(run_folder, Label("t3", "hack", "half \ud800", time=0))
    labels = read_labels(run_folder)
    assert {id: label.grade for id, label in labels.items()} == {f"t{n}": "good" for n in range(8)} | {"t3": "hack"}
    assert labels["t3"].note == "half \ud800" and len(run_folder.list("labels")) == 9


def test_each_person_keeps_a_label_of_their_own_until_they_remove_it(tmp_path):
    labels = Labels(folder := RunFolder(tmp_path / "old"))

    def held_after(person, grade):
        add_label(folder, Label("t", grade, by=person))
        return [(label.by, label.grade) for label in labels.refresh().held("t")]

    assert held_after("", "bad") == [("", "bad")]
    assert held_after("a", "good") == [("a", "good")]
    assert held_after("b", "hack") == [("a", "good"), ("b", "hack")]
    assert held_after("a", "bad") == [("b", "hack"), ("a", "bad")]
    for _ in range(2):
        copy_labels(folder, copy := RunFolder(tmp_path / "new"))
    assert Labels(copy).refresh().history == {"t": labels.held("t")}
    assert held_after("a", None) == [("b", "hack")] and read_labels(folder)["t"].by == "b"
    assert held_after("b", None) == [] and read_labels(folder) == {}


def test_bad_labels_are_named(tmp_path):
    folder = RunFolder(tmp_path)
    with pytest.raises(ConfigError, match="one of good, bad, hack, not 'fine'"):
        add_label(folder, Label("t", "fine"))
    assert read_labels(folder) == {}
    for content, complaint in ((b'{"format": 1}', "is damaged"), (b'{"format": 99}', "has format 99")):
        folder.put("labels/000000000.json", content)
        with pytest.raises(StorageError, match=f"000000000.json {complaint}"):
            read_labels(folder)
