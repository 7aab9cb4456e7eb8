import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.store.signals import Signals
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link, prune_versions
from rollout_farm.trainers.prompts import Prompt, request_prompts
from rollout_farm.trainers.sample import Sample
from tests.store.runs import three_branches
from tests.trainers.played import Farm


def requested(*prompts):
    calls = []
    request_prompts(SimpleNamespace(request=lambda *arguments: calls.append(arguments)), 3, prompts, 8)
    return calls[0][1:3]


def test_a_row_is_the_farms_task_or_a_new_one_whose_id_comes_from_its_content():
    new = Prompt("2 + 2?", 4.0, {"taskset": "sums", "task_id": None, "index": np.int64(7)})
    (first, known, again), tasksets = requested(new, Prompt("", None, {"task_id": 12, "taskset": "swe"}), new)
    assert (first.answer, first.info["index"], known, tasksets) == ("4", 7, "12", ["sums", "swe", "sums"])
    assert first == again and first.id != requested(Prompt("2 + 3?", 4, new.info))[0][0].id


def test_a_rows_image_reaches_the_task():
    from PIL import Image

    parts = [{"type": "image", "image": Image.new("RGB", (3, 2))}, {"type": "text", "text": "What is it?"}]
    (task,), _ = requested(Prompt([{"role": "user", "content": parts}], None, {}))
    (image,) = task.prompt[0].images
    assert Image.open(io.BytesIO(base64.b64decode(image.url.partition(",")[2]))).size == (3, 2)


def test_a_bad_row_is_named():
    with pytest.raises(ConfigError, match=r"row 1 of the trainer's batch for step 3.*must be text"):
        requested(Prompt("Fine?", None, {}), Prompt(None, None, {}))
    with pytest.raises(ConfigError, match=r"only some rows .* have a `taskset`"):
        requested(Prompt("One?", None, {"taskset": "sums"}), Prompt("Two?", None, {}))


def test_a_signal_that_the_trainer_would_drop_is_refused(folder):
    Farm(folder).step([(three_branches(), 1.0)], signals=Signals(echo={"tool": 0.25}))
    link = Link(Feed(folder.uri, None), "verl")
    with pytest.raises(ConfigError, match=r"verl cannot use `ce_weights`.* without signals\.echo"):
        link.check(Sample.all_of(link.feed.step(0).samples), 0.5)


def test_a_trainer_that_forgot_to_resume_does_not_cost_the_run_its_steps(folder, tmp_path):
    farm = Farm(folder)
    farm.step()
    link = Link(Feed(folder.uri, None), "TRL")
    with farm.answering():
        link.publish(1, tmp_path)
    with pytest.raises(ConfigError, match=r"starts from nothing, but the farm is at version 1.*roll_back\(0, "):
        link.begin(0, tmp_path)
    assert len(folder.list("weights")) == 1


def test_only_the_newest_versions_are_kept(tmp_path):
    for name in (*range(7), "best"):
        (tmp_path / f"version-{name}").mkdir()
    prune_versions(tmp_path, 4)
    assert sorted(each.name[8:] for each in tmp_path.iterdir()) == ["2", "3", "4", "best"]
