"""The same command after an edit of the user's code, on the embedded Ray."""

import pytest

import rollout_farm as rf

pytestmark = pytest.mark.heavy

CONSTANT = """
import rollout_farm as rf

class Constant(rf.Taskset):
    env: dict[str, str] = {}

    def tasks(self):
        return [rf.Task(id=str(n), prompt="?", answer="4") for n in range(2)]

    @rf.reward
    def given(self, trace):
        return 1
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_an_edited_reward_never_gives_the_old_score(project, monkeypatch):
    (code := project.folder / "constant.py").write_text(CONSTANT)
    tasksets = [{"id": "constant.py:Constant", "env": {"KEY": "hunter2-xyzzy"}}]
    project.config = {"tasksets": tasksets, "harnesses": [{"id": "oracle"}], "run": {"output": "out"}}
    assert "1.000" in project.run("eval")

    edit(code, "return 1", "return 0.25")
    said = project.run("eval", status=2)
    assert all(word in said for word in ("constant.py", "was 1 and would now be 0.25", "--fresh", "rescore"))
    assert "1.000" not in said

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert [each.reward for each in rf.run(project.folder / "farm.toml", fresh=True).outcomes()] == [0.25, 0.25]
    (old,) = project.folder.glob("out-old-*")
    assert [each.reward for each in rf.open_run(old).outcomes()] == [1, 1]
    assert not any(b"hunter2" in file.read_bytes() for file in old.rglob("*") if file.is_file())
