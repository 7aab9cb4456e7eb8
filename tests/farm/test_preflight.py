"""What would give wrong results without an error is refused before the run."""

import json
from itertools import islice

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.preflight import survey
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.task_source import training_groups
from rollout_farm.store.exchange import Offer, write_offer
from rollout_farm.store.folder import RunFolder
from rollout_farm.testing.engine import Say, ScriptedEngine

TASKS = """
import itertools
import rollout_farm as rf

class Guess(rf.Taskset):
    first: int = 0

    def tasks(self):
        return (rf.Task(id=str(n), prompt="Guess.", answer=str(self.first + n)) for n in range(3))

    @rf.tool
    def guess(self, number: int):
        '''Try one.'''

    @rf.reward
    def right(self, task, trace):
        return 1

class Piles(Guess):
    def tasks(self):
        return (rf.Task(id=str(n), prompt="Can you win?", answer="yes", info={"n": self.first + n}) for n in range(3))

class Endless(Guess):
    endless = True

    def tasks(self):
        return (rf.Task(id=str(n), prompt="Guess.", answer=str(n)) for n in itertools.count())

class Camera(Guess):
    @rf.tool
    def look(self) -> rf.Image:
        '''Take a picture.'''

class Files(rf.Taskset):
    def tasks(self):
        yield rf.Task(id="a", prompt="Write a file.")

    @rf.reward
    async def written(self, sandbox):
        return 0

class Replies(Files):
    async def written(self, sandbox, trace):
        return 0

class Tooled(Files):
    @rf.tool
    async def write(self, sandbox, text: str):
        '''Write it.'''

class Idle(Files):
    def tasks(self):
        yield rf.Task(id="a", prompt="Write a file.", sandbox=rf.SandboxSpec())

    def written(self, trace):
        return 0
"""


@pytest.fixture
def load(tmp_path, model_folder):
    (tmp_path / "tasks.py").write_text(TASKS)

    def load(**sections):
        model = {"name": str(model_folder), "engine": "vllm"}
        base = {"model": model, "runtime": {"id": "subprocess"}, "run": {"output": "out", "group_size": 2}}
        return Config.load(Source(base | sections, tmp_path))

    return load


@pytest.fixture
def check(load, tmp_path):
    return lambda mode="serve", **sections: survey(load(**sections), tmp_path, mode, installs=False)


def rows(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


async def test_gsm8k_held_out_without_a_split_is_refused(check, tmp_path, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for split in ("train", "test"):
        table = pa.table({"question": [f"A {split} sum?"], "answer": ["#### 4"]})
        pq.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: tmp_path / name.partition("/")[2])
    with pytest.raises(ConfigError, match="'gsm8k' would train on 1 held-out task"):
        await check(tasksets=[{"id": "gsm8k"}], held_out=[{"id": "gsm8k", "name": "exam"}])
    found = await check(tasksets=[{"id": "gsm8k"}], held_out=[{"id": "gsm8k", "name": "exam", "split": "test"}])
    assert found.tasks == {"gsm8k": 1, "exam": 1}


@pytest.mark.parametrize("mode", ["serve", "generate"])
@pytest.mark.parametrize(
    "prompt", ["What is 2 + 2?", " What is\r\n2 + 2?", [{"role": "user", "content": "What is 2 + 2?"}]]
)
async def test_the_same_prompt_overlaps_whatever_its_id_and_other_columns(check, tmp_path, prompt, mode):
    train = rows(tmp_path / "a.jsonl", {"id": "a", "prompt": "What is 2 + 2?", "answer": "4", "source": "web"})
    exam = rows(
        tmp_path / "b.jsonl",
        {"id": "a", "prompt": "Other", "answer": "4"},
        {"id": "b", "prompt": prompt, "answer": "four"},
    )
    with pytest.raises(ConfigError, match="its task 'a' is the same as 'b' of 'exam'"):
        await check(
            mode, tasksets=[{"id": "table", "path": train}], held_out=[{"id": "table", "name": "exam", "path": exam}]
        )


@pytest.mark.parametrize("name", ["Guess", "Piles"])
async def test_tasks_that_hide_something_may_share_a_prompt_and_an_id(check, name):
    train = {"id": f"tasks.py:{name}"}
    assert (await check(tasksets=[train], held_out=[train | {"name": "exam", "first": 3}])).tasks["exam"] == 3
    with pytest.raises(ConfigError, match="its task '2' is the same as '0' of 'exam'"):
        await check(tasksets=[train], held_out=[train | {"name": "exam", "first": 2}])


async def test_an_endless_taskset_is_refused_by_its_start_and_later_skips_what_is_held_out(check, load):
    train = [{"id": "tasks.py:Endless"}]
    with pytest.raises(ConfigError, match="3 held-out tasks"):
        await check(tasksets=train, held_out=[{"id": "tasks.py:Guess", "first": 500}])
    config = load(tasksets=train, held_out=[{"id": "tasks.py:Guess", "first": 1500}])
    answers = {
        int(group.task.answer) for group in islice(training_groups(config, "serve", RunState(config, "serve")), 2045)
    }
    assert answers == set(range(2048)) - {1500, 1501, 1502}


def test_a_held_out_task_that_joins_a_pool_is_skipped(load, tmp_path):
    old, held, new = ({"prompt": prompt, "answer": "1"} for prompt in ("old", "held", "new"))
    exam = {"id": "table", "path": rows(tmp_path / "exam.jsonl", held)}
    config = load(tasksets=[{"id": "pool", "path": rows(tmp_path / "pool.jsonl", old)}], held_out=[exam])
    groups = training_groups(config, "serve", RunState(config, "serve"))
    assert next(groups).task.prompt == "old"
    rows(tmp_path / "pool.jsonl", old, held, new)
    assert {group.task.prompt for group in islice(groups, 9)} == {"old", "new"}


async def test_under_serve_a_judge_must_name_its_model(check, model_folder):
    tasksets, judge = [{"id": "arithmetic"}], {"id": "rubric", "questions": ["Polite?"]}
    with pytest.raises(ConfigError, match="the judge 'rubric' names no model"):
        await check(tasksets=tasksets, judges=[judge])
    with pytest.raises(ConfigError, match=r"program\.judge names no model"):
        await check(tasksets=tasksets, program={"id": "agent-judge"})
    models = {"fixed": {"name": str(model_folder), "engine": "vllm"}}
    assert (await check(tasksets=tasksets, judges=[judge | {"models": ["fixed"]}], models=models)).tasks
    assert (await check("generate", tasksets=tasksets, judges=[judge])).tasks


@pytest.mark.parametrize(("name", "refused"), [("Files", True), ("Idle", True), ("Replies", False), ("Tooled", False)])
async def test_chat_is_refused_where_nothing_joins_the_model_to_the_sandbox(check, name, refused):
    tasksets = [{"id": f"tasks.py:{name}"}]
    assert (await check("eval", tasksets=tasksets, harnesses=[{"id": "bash"}, {"id": "noop"}])).sandboxed
    if refused:
        with pytest.raises(ConfigError, match="the harness 'chat' gives the model no way"):
            await check("eval", tasksets=tasksets)
    else:
        assert (await check("eval", tasksets=tasksets)).sandboxed


async def test_chat_is_refused_on_harbor_and_swe(check, tmp_path, pytestconfig):
    row = {
        "instance_id": "a",
        "base_commit": "a" * 40,
        "image": "x",
        "problem_statement": "?",
        "FAIL_TO_PASS": ["a.py"],
        "PASS_TO_PASS": [],
    }
    paths = {"harbor": str(pytestconfig.rootpath / "examples/harbor"), "swe": rows(tmp_path / "swe.jsonl", row)}
    for id, path in paths.items():
        with pytest.raises(ConfigError, match="the harness 'chat' gives the model no way"):
            await check("eval", tasksets=[{"id": id, "path": path}], runtime={"id": "docker"})


async def test_a_server_that_holds_trained_weights_is_refused_unless_the_run_has_its_own(check, model_folder, tmp_path):
    async with ScriptedEngine(model_folder, lambda prompt: "OK") as engine:
        engine.label = "7"
        model = {"name": str(model_folder), "engine": "vllm", "base_url": engine.url}
        with pytest.raises(ConfigError, match="still holds version 7"):
            await check(tasksets=[{"id": "arithmetic"}], model=model)
        write_offer(RunFolder(tmp_path / "out"), Offer(7))
        assert (await check(tasksets=[{"id": "arithmetic"}], model=model)).tasks


async def test_images_are_refused_for_a_model_that_takes_none(check, model_folder, tmp_path):
    def script(prompt):
        return Say("At most 0 image(s)", 400) if prompt.request.content_parts else "OK"

    message = {"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}
    pictures = {"id": "table", "path": rows(tmp_path / "a.jsonl", {"prompt": [message], "answer": "4"})}
    async with ScriptedEngine(model_folder, script) as engine:
        model = {"name": str(model_folder), "engine": "vllm", "base_url": engine.url}
        assert (await check("eval", tasksets=[{"id": "arithmetic"}], model=model)).tasks
        for taskset in (pictures, {"id": "tasks.py:Camera"}):
            with pytest.raises(ConfigError, match="takes no images"):
                await check("eval", tasksets=[taskset], model=model)


async def test_training_on_contains_is_warned_of(check, tmp_path):
    table = {"id": "table", "path": rows(tmp_path / "a.jsonl", {"prompt": "?", "answer": "4"}), "reward": "contains"}
    assert ["list of guesses" in warning for warning in (await check(tasksets=[table])).warnings] == [True]
