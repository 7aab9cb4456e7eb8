import asyncio
import re
import sys

import pytest
import tomli_w
from typer.testing import CliRunner

from rollout_farm.cli import app
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.forge.optimize import Optimize
from rollout_farm.forge.step import run_loaded_step
from rollout_farm.testing.engine import Say

pytestmark = pytest.mark.heavy

TABLE = {"id": "table", "path": "tasks.csv", "system_prompt": "Repeat it."}


def script(prompt):
    if "You improve the system prompt" in prompt.text:
        return "Prompt: Repeat it\nin capitals." if "WORD" in prompt.text else "I see no answers."
    word = re.search(r"word\d+", prompt.text)[0]
    return word.upper() if "capitals" in prompt.text else word


@pytest.fixture
def optimize(forge, tmp_path):
    (tmp_path / "tasks.csv").write_text("id,prompt,answer\n" + "".join(f"t{n},word{n},WORD{n}\n" for n in range(8)))

    async def run(script=script, keys=None, **sections):
        forge.script, source = script, Source({"model": forge.model, "tasksets": [TABLE]} | sections, tmp_path)
        return await run_loaded_step(
            Optimize(**{"evaluations": 16} | (keys or {})), "optimize", source, forge.output, forge
        )

    return run


async def test_a_planted_rule_is_found_and_scored_on_tasks_that_the_search_never_saw(optimize, forge):
    heard = []
    report = await optimize(lambda prompt: heard.append(prompt.text) or script(prompt))
    with pytest.raises(ConfigError, match="cannot resume"):
        await optimize(keys={"max_tokens": 99})
    assert (forge.output / "system_prompt.txt").read_text() == "Repeat it\nin capitals."
    scores = report["details"]["held_out"]
    assert [(scores[when]["mean_reward"], scores[when]["scored"]) for when in ("before", "after")] == [(0, 2), (1, 2)]
    words = [set(re.findall(r"word\d+", text)) for text in heard]
    assert set().union(*words[:2]) == set().union(*words[-2:])
    assert set().union(*words[:2]).isdisjoint(set().union(*words[2:-2]))


async def test_neither_a_held_out_task_nor_its_judge_has_a_part_in_the_search(optimize, forge, tmp_path):
    (tmp_path / "exam.csv").write_text("prompt,answer\nword3,WORD3\n")
    heard = []

    def with_judge(prompt):
        heard.append(prompt.text)
        return "Verdict: yes" if "Is it fine?" in prompt.text else script(prompt)

    judges = [{"id": "rubric", "questions": ["Is it fine?"], "tasksets": ["exam"]}]
    report = await optimize(with_judge, held_out=[TABLE | {"name": "exam", "path": "exam.csv"}], judges=judges)
    assert [scores["mean_reward"] for scores in report["details"]["held_out"].values()] == [1, 2]
    assert forge.drops == {"t3": "duplicate"}
    assert not any("word3" in text or "Is it fine?" in text for text in heard[2:-2])


async def test_a_budget_stops_the_search_and_a_resume_repeats_no_call(optimize, forge):
    report = await optimize(budget={"calls": 6})
    assert (report["state"], report["details"]["held_out"]["after"], len(forge.engine.requests)) == ("stopped", None, 6)
    report = await optimize()
    assert (report["kept"], report["spent"]["calls"]) == (1, len(forge.engine.requests))
    assert len(set(report["runs"])) == len(list(forge.output.glob("runs/*")))


async def test_the_command_prints_both_scores_and_where_the_prompt_is(optimize, forge, tmp_path):
    forge.script = script
    config = {"model": forge.model, "tasksets": [TABLE], "run": {"output": "out"}}
    (file := tmp_path / "farm.toml").write_text(tomli_w.dumps(config))
    arguments = ["optimize", str(file), "optimize.evaluations=10"]
    said = (await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False)).stdout
    assert re.search(r"before: 0.000 .*2 rollouts scored.*\n.*after: 1.000", said)
    assert f"the best prompt is in {tmp_path}/out-optimize/system_prompt.txt" in said


async def test_a_large_taskset_leaves_evaluations_for_the_search(optimize, tmp_path):
    (tmp_path / "tasks.csv").write_text("id,prompt,answer\n" + "".join(f"t{n},word{n},WORD{n}\n" for n in range(40)))
    with pytest.raises(ConfigError, match="would all go on the first prompt"):
        await optimize(keys={"evaluations": 10})
    assert (await optimize(keys={"evaluations": 10, "validation": 2}))["kept"] == 1


async def test_a_failed_reflection_ends_the_command_and_is_no_verdict_on_a_prompt(optimize):
    with pytest.raises(RunError, match="reflect failed"):
        await optimize(lambda prompt: Say(status=400) if "You improve" in prompt.text else script(prompt))
    assert (await optimize())["kept"] == 1


async def test_bad_input_is_refused_before_any_call(optimize, forge, monkeypatch):
    with pytest.raises(ConfigError, match="2 tasks leave none"):
        await optimize(tasksets=[TABLE | {"limit": 2}])
    monkeypatch.setitem(sys.modules, "gepa.api", None)
    with pytest.raises(ConfigError, match=r"uv pip install 'rollout-farm\[optimize\]'"):
        await optimize()
    assert not forge.engine.requests
