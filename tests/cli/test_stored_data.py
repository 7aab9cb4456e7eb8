"""What the real command does with a folder that is old, damaged or gone."""

import json
import shutil

import pytest

from rollout_farm.store.audit import audit
from tests.store.test_checksums import flip
from tests.store.test_format_1 import STORED

pytestmark = pytest.mark.heavy

TASKS = "id,prompt,answer,user\nsum,What is 6 x 7? Ünïcode ✓,42,I want digits.\nbroken,Break.,1,None.\n"
SCRIPT = """
def answer(prompt):
    return "Reason: None.\\nVerdict: no" if "Verdict:" in prompt.text else "[DONE]" if "[DONE]" in prompt.text else "1"
"""


def test_a_run_of_format_1_resumes_into_a_mixed_one_which_damage_stops(project, model_folder):
    shutil.copytree(STORED, project.output)
    shutil.copytree(model_folder, project.folder / "model")
    (project.folder / "tasks.csv").write_text(TASKS)
    (project.folder / "script.py").write_text(SCRIPT)
    project.config = {
        "model": project.config["model"] | {"name": "model"},
        "tasksets": [{"id": "table", "path": "tasks.csv"}],
        "harnesses": [{"id": "bash"}],
        "runtime": {"id": "subprocess"},
        "program": {"id": "simulated-user"},
        "judges": [{"id": "rubric", "weight": 0.5, "questions": [{"text": "Did it use a tool?"}]}],
        "run": {"output": "out", "group_size": 3, "seed": 1},
        "shards": {"ranks": 2},
    }
    old = project.opened().samples().to_pylist()
    assert "resuming" in project.run("generate")
    run = project.opened()
    assert (run.steps, run.samples(0).to_pylist(), run.samples(1)["reward"].to_pylist()) == ([0, 1], old, [1.0] * 3)
    assert [run.samples(step).schema.metadata[b"format"] for step in run.steps] == [b"1", b"2"]
    assert (run.summary["scored"], audit(run).problems) == (6, [])

    commits = sorted((project.output / "commits").iterdir())
    (scores, *_) = json.loads(commits[4].read_text())["scores"]
    flip(run.folder, scores, 9999)
    assert f"{scores} is damaged" in project.run("generate", status=1)
    flip(run.folder, scores, 9999)
    for commit in commits[-2:]:
        commit.unlink()
    for command in ("generate", "audit"):
        assert f"{commits[-2].name} is missing" in project.run(command, status=1)


def test_a_run_stops_when_its_folder_is_deleted(project):
    (project.folder / "hold").touch()
    running = project.start("generate")
    project.until(lambda: len(project.committed()) == 16, running)
    shutil.rmtree(project.output.rename(project.folder / "gone"), ignore_errors=True)
    (project.folder / "hold").unlink()
    assert "was deleted or replaced" in project.finish(running, status=1)
    assert not project.output.exists()
