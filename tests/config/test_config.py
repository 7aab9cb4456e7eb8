import json
import re

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import read_source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.resume.same_run import check_same_run

TEXT = """\
[model]
name = "a/model"

[sampling]
max_tokens = 8

[[tasksets]]
id = "table"
path = "data/tasks.jsonl"
system_prompt = '''Sois bref,
s'il te plaît.'''

[[harnesses]]
id = "bash"

[run]
output = "runs/one"
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/tasks.jsonl").write_text('{"prompt": "Q", "answer": "A"}')

    def load(*overrides, data=None):
        (tmp_path / "farm.toml").write_bytes(data or TEXT.encode())
        return Config.load(read_source(tmp_path / "farm.toml", overrides))

    return load


def test_paths_are_relative_to_the_config_file(load, tmp_path):
    config = load()
    assert (config.tasksets[0].path, config.run.output) == (tmp_path / "data/tasks.jsonl", str(tmp_path / "runs/one"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_means_the_same_however_it_was_saved(load, tmp_path, encoding, newline):
    saved = load(data=TEXT.replace("\n", newline).encode(encoding))
    assert saved.resolved(tmp_path) == load().resolved(tmp_path)


def test_overrides_take_toml_values_or_plain_text(load):
    config = load("run.group_size=8", "tasksets.limit=3", "harnesses[0].compact_at=null", "model.name=b/c=d")
    assert (config.run.group_size, config.tasksets[0].limit, config.harnesses[0].compact_at) == (8, 3, None)
    assert config.model.name == "b/c=d"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampling.temprature=1", "sampling: unknown key 'temprature' (did you mean 'temperature'?)"),
        ("runs.seed=1", "unknown key 'runs' (did you mean 'run'?)"),
        ("tasksets.0.limt=1", "tasksets.0: unknown key 'limt'"),
        ("harnesses.0.turns=1", "harnesses.0: unknown key 'turns'"),
        ("run.group_size=0", "run.group_size: input should be greater than 0, not 0"),
        ("run.group_size=true", "run.group_size: input should be a number, not True"),
        ("sampling.temperature=nan", "sampling.temperature: input should be a finite number"),
        ("model.engine=endpoint", "model: the 'endpoint' engine needs one base_url"),
        ("model.tensor_parallel=2", "'tensor_parallel' does not apply to the 'local' engine"),
        ("harnesses.0.id=bsah", "harnesses.0.id: 'bsah' is not among the installed harnesses"),
        ("harnesses.0.id=missing.py:X", "missing.py does not exist"),
        ("runtime=docker", "runtime: write it as a [runtime] section"),
        ("tasksets={id='table'}", "tasksets: write each one under a [[tasksets]] heading"),
        ("harnesses=[{id='chat'},{id='chat'}]", "2 harnesses are called 'chat'"),
        ("signals.teacher=big", "there is no [models.big] section"),
        ("tasksets.5.limit=1", "cannot set tasksets.5.limit: there are only 1"),
        ("run.output.x=1", "cannot set run.output.x"),
        ("verbose", "should look like KEY=VALUE"),
        ("run.output=~runs/first", "'~runs' is nobody's home folder"),
        ("model.chat_template=~templates/a.jinja", "'~templates' is nobody's home folder"),
    ],
)
def test_a_mistake_is_named(load, override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(override)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[run\n", "line 1"),
        (b"\n", "run is required"),
    ],
)
def test_an_unreadable_file_is_explained(load, data, message):
    with pytest.raises(ConfigError, match=message):
        load(data=data)


@pytest.mark.parametrize(("text", "advice"), [("a =\u00a01", "no-break spaces"), ("```toml\na = 1\n```", "``` lines")])
def test_what_came_along_with_a_paste_is_named(load, text, advice):
    with pytest.raises(ConfigError, match=advice):
        load(data=text.encode())


def test_a_resolved_config_reads_back_the_same_with_its_nulls(load, tmp_path):
    resolved = load("harnesses.0.compact_at=null").resolved(tmp_path)
    (tmp_path / "again.json").write_text(json.dumps(resolved))
    again = Config.load(read_source(tmp_path / "again.json"))
    assert again.harnesses[0].compact_at is None
    assert again.resolved(tmp_path) == resolved
    assert str(tmp_path) not in json.dumps(resolved)


@pytest.mark.parametrize(
    ("override", "refusal"),
    [
        ("run.concurrency=3", None),
        ("model.timeout=5", None),
        ("limits.timeout=5", None),
        ("tasksets.limit=5", None),
        ("workers.rollouts=5", None),
        ("model.name=other", "model.name was 'a/model' and is now 'other'"),
        ("sampling.temperature=0.5", "sampling.temperature was 1.0"),
        ("run.seed=1", "run.seed"),
        ("run.group_size=2", "run.group_size"),
        ("tasksets.reward=contains", "tasksets.0.reward"),
        ("tasksets.system_prompt=Other", "tasksets.0.system_prompt"),
        ("model.template_args.enable_thinking=false", "model.template_args"),
        ("shards.ranks=2", "shards.ranks"),
    ],
)
def test_a_resumed_run_may_change_how_but_not_what(load, tmp_path, override, refusal):
    before, after = ({"command": "eval", "config": c.resolved(tmp_path)} for c in (load(), load(override)))
    assert before != after
    if refusal is None:
        check_same_run(before, after, "the run")
    else:
        with pytest.raises(ConfigError, match=re.escape(refusal)):
            check_same_run(before, after, "the run")
