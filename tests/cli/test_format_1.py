"""The run that the first release stored, resumed by today's command. format-1-model/ has its tokenizer and template."""

import json
import shutil

import pytest

from tests.store.test_format_1 import STORED, as_far_as, contents

TASKS = """\
id,prompt,answer,user
sum,What is 6 x 7? Ünïcode ✓,42,I want digits.
broken,Break.,1,None.
added,What is 2 - 1?,1,None.
"""
SCRIPT = """
def answer(prompt):
    if "You answer one question" in prompt.text:
        return "Reason: It ran nothing.\\nVerdict: no"
    return "Thanks. [DONE]" if "You play a person" in prompt.text else "1"
"""


@pytest.mark.heavy
def test_it_resumes_to_the_end_and_keeps_all_that_it_had(project):
    shutil.copytree(STORED, project.output)
    shutil.copytree(STORED.with_name("format-1-model"), project.folder / "model")
    (project.folder / "tasks.csv").write_text(TASKS, encoding="utf-8")
    (project.folder / "script.py").write_text(SCRIPT)
    project.config = {
        "model": project.config["model"] | {"name": "model"},
        "tasksets": [{"id": "table", "path": "tasks.csv"}],
        "harnesses": [{"id": "bash"}],
        "runtime": {"id": "subprocess"},
        "program": {"id": "simulated-user"},
        "judges": [{"id": "rubric", "weight": 0.5, "questions": ["Did it use a tool?"]}],
        "run": {"output": "out", "group_size": 3, "seed": 1},
        "shards": {"ranks": 2},
    }
    assert "resuming" in project.run("generate")
    project.run("audit")

    run = project.opened()
    assert [run.summary[key] for key in ("state", "planned", "scored", "failed")] == ["finished", 9, 9, 0]
    samples = sorted(tuple(row.values()) for row in run.samples(columns=["step", "task_id", "reward"]).to_pylist())
    old_step = [(0, "sum", 0.5), (0, "sum", 0.5), (0, "sum", 1.5)]
    assert samples == [*old_step, *[(1, "added", 1.0)] * 3, *[(1, "broken", 1.0)] * 3]
    old, now = json.loads(STORED.with_suffix(".json").read_text()), contents(run)
    old_traces = {row["trace_id"] for row in old["traces"]}
    assert as_far_as(old, {name: [row for row in now[name] if row["trace_id"] in old_traces] for name in now}) == old
    for file in (*STORED.glob("*/*.*"), *STORED.glob("samples/*/*")):
        assert (project.output / file.relative_to(STORED)).read_bytes() == file.read_bytes()
