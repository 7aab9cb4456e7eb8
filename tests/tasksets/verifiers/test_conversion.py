"""`rollout-farm convert`."""

import tomllib

import pytest
from typer.testing import CliRunner

from rollout_farm.cli import app
from rollout_farm.config.config import Config
from rollout_farm.config.source import read_source
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.verifiers.conversion import convert

TERMINAL_BENCH = """
model = "big/model"
num_rollouts = 4
sampling.temperature = 0.5
[env]
taskset.id = "primeintellect/terminal-bench-2"
agent = { harness = { id = "codex", version = "0.177.3" }, runtime.type = "docker", max_turns = 50 }
"""
JUDGED = """
num_tasks = 2
client = { base_url = "http://127.0.0.1:8000/v1", api_key_var = "KEY" }
[env]
id = "agentic-judge"
taskset = { id = "ada/sums", digits = 3 }
solver = { harness.id = "bash", runtime = { type = "docker", image = "debian" } }
judge.model = "wise"
"""


def test_terminal_bench_becomes_a_harbor_run_and_no_file_is_overwritten(tmp_path):
    (theirs := tmp_path / "tb.toml").write_text(TERMINAL_BENCH)
    command = ["convert", str(theirs), "--output", str(ours := tmp_path / "tb-farm.toml")]
    assert CliRunner().invoke(app, command).exit_code == 0
    config = Config.load(read_source(ours))
    assert (config.tasksets[0].id, config.tasksets[0].dataset) == ("harbor", "terminal-bench/terminal-bench-2")
    assert (config.harnesses[0].id, config.harnesses[0].version, config.runtime.id) == ("codex", "0.177.3", "docker")
    assert (config.model.name, config.model.api_key_env, config.sampling.temperature) == (
        "big/model",
        "PRIME_API_KEY",
        0.5,
    )
    assert (config.run.group_size, config.limits.max_turns) == (4, 50)
    assert "File exists" in str(CliRunner().invoke(app, command).exception)
    with pytest.raises(ConfigError, match="rollout-farm convert"):
        Config.load(read_source(theirs))


def test_an_agent_keeps_its_skills_and_disabled_tools():
    keys = '"claude_code", skills = ["a/b"], disabled_tools = ["Bash"]'
    theirs = tomllib.loads(TERMINAL_BENCH.replace('"codex", version = "0.177.3"', keys))
    [harness] = convert(theirs, {}, "run").config["harnesses"]
    assert harness == {"id": "claude-code", "skills": ["a/b"], "disabled_tools": ["Bash"]}


def test_an_env_keeps_its_keys_and_an_agents_model_gets_a_section():
    config = convert(tomllib.loads(JUDGED), {}, "judged").config
    rest = {"id": "agentic-judge", "solver": {"harness": {"id": "bash"}, "runtime": {"image": "debian"}}}
    taskset = {"id": "verifiers", "env": "ada/sums", "package": "hub:ada/sums", "args": {"digits": 3}, "limit": 2}
    assert config["tasksets"] == [taskset | {"env_config": rest, "models": {"judge": "judge"}}]
    assert config["harnesses"] == [{"id": "bash"}]
    assert config["models"] == {"judge": config["model"] | {"name": "wise"}}


@pytest.mark.parametrize(("own", "judges"), [("", "high"), ("judge.sampling.reasoning_effort = 'low'", "low")])
def test_a_reasoning_effort_goes_to_each_model_unless_its_agent_has_another(own, judges):
    config = convert(tomllib.loads(f"sampling.reasoning_effort = 'high'\n{JUDGED}{own}"), {}, "judged").config
    models = (config["model"], config["models"]["judge"])
    assert [Model(**model).reasoning_effort for model in models] == ["high", judges]
    assert "judge" not in config["tasksets"][0]["env_config"]


@pytest.mark.parametrize(
    ("theirs", "said"),
    [
        (f"sampling.min_p = 0.1\nselect.skip = 3\n{JUDGED}", "sampling.min_p, select.skip"),
        (TERMINAL_BENCH.replace("version =", "disabled_tools = ['x'], version ="), "no counterpart of disabled_tools"),
        (TERMINAL_BENCH.replace("docker", "e2b"), "no runtime 'e2b'"),
        ("env.taskset.id = 'sums'", "say where 'sums' comes from"),
        ("model = 'm'", "no env.taskset.id"),
        ("env = 3", "wrong type"),
    ],
)
def test_what_cannot_be_converted_is_named(theirs, said):
    with pytest.raises(ConfigError, match=said):
        convert(tomllib.loads(theirs), {}, "run")
