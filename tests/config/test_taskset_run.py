"""`[tasksets.run]`, from the config to the stored samples, in each command that takes it."""

import json
from collections import Counter

import pytest

import rollout_farm as rf
from rollout_farm.cli.running import _check
from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.launch import launch
from rollout_farm.farm.stored.rescore import rescore
from rollout_farm.farm.stored.reshard import SampleSettings, reshard
from rollout_farm.farm.validation import validate
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]

TASKS = """
import rollout_farm as rf

class Parity(rf.Taskset):
    def tasks(self):
        yield from (rf.Task(id=str(n), prompt=f"{self.name} {n}", answer="yes") for n in range(2))

    @rf.reward(isolated=False)
    def odd(self, task, trace):
        return float(trace.last_reply.startswith("yes"))

class Tool(Parity):
    @rf.tool
    def run(self) -> str:
        "Run."
        return "ran"
"""
OWN = {
    "harnesses": ["second", {"id": "chat", "name": "third"}],
    "group_size": 6,
    "sampling": {"temperature": 0.5},
    "limits": {"max_tokens": 3},
    "advantages": {"estimator": "tasks.py:sevens"},
    "runtime": "subprocess",
}


@pytest.fixture
def values(tmp_path, forge):
    (tmp_path / "tasks.py").write_text(TASKS + "\ndef sevens(rewards, outcomes):\n    return [7.0] * len(rewards)\n")
    forge.script = lambda prompt: ("yes" if prompt.sampling.seed % 2 else "no") + " and so on, for a good while more"
    return {
        "model": forge.model,
        "sampling": {"max_tokens": 50},
        "harnesses": [{"id": "chat"}, {"id": "chat", "name": "second"}],
        "tasksets": [{"id": "tasks.py:Parity", "name": "plain"}, {"id": "tasks.py:Parity", "name": "own", "run": OWN}],
        "run": {"output": "out", "group_size": 2},
    }


def with_own(values, **keys):
    return values | {"tasksets": [values["tasksets"][0], values["tasksets"][1] | {"run": OWN | keys}]}


def sevens(run):
    return Counter(row["taskset"] for row in run.samples().to_pylist() if row["advantage"] == 7)


async def test_each_taskset_runs_under_its_own_settings(tmp_path, forge, values, monkeypatch):
    summary = await launch(Source(values, tmp_path), "generate", forge)
    run = rf.open_run(tmp_path / "out")
    planned = {(row["taskset"], row["harness"]): (row["planned"], row["scored"]) for row in summary["results"]}
    assert planned == {
        ("plain", "chat"): (4, 4),
        ("plain", "second"): (4, 4),
        ("own", "second"): (12, 12),
        ("own", "third"): (12, 12),
    }
    ran = {
        (outcome.identity.taskset, trace.calls[0].sampling.temperature, trace.calls[0].usage.output_tokens <= 3)
        for outcome, trace in run.rollouts()
    }
    assert ran == {("plain", 1.0, False), ("own", 0.5, True)}
    assert sevens(run) == {"own": 24} and audit(run).problems == []
    assert not {b"sampling", b"advantage_estimator"} & run.samples(0).schema.metadata.keys()

    monkeypatch.chdir(tmp_path)
    await reshard(run, RunFolder(tmp_path / "resharded"), SampleSettings(), forge)
    await rescore(run, RunFolder(tmp_path / "rescored"), None, [], forge)
    for name in ("resharded", "rescored"):
        again = rf.open_run(tmp_path / name)
        assert (sevens(again), len(again.samples()), again.config["tasksets"][1]["run"]) == ({"own": 24}, 32, OWN)


async def test_an_eval_resumes_only_under_the_same_own_settings(tmp_path, forge, values):
    await launch(Source(values, tmp_path), "eval", forge)
    calls = len(forge.engine.requests)
    longer = with_own(values, limits={"max_tokens": 3, "timeout": 900})
    summary = await launch(Source(longer, tmp_path), "eval", forge)
    assert (summary["scored"], len(forge.engine.requests)) == (32, calls)
    with pytest.raises(ConfigError, match=r"tasksets\.1\.run\.group_size has changed, and is now 3"):
        await launch(Source(with_own(values, group_size=3), tmp_path), "eval", forge)
    gained = values | {"tasksets": [values["tasksets"][0] | {"run": {"sampling": {"top_k": 2}}}, values["tasksets"][1]]}
    with pytest.raises(ConfigError, match=r"tasksets\.0\.run\.sampling\.top_k has changed"):
        await launch(Source(gained, tmp_path), "eval", forge)


async def test_check_and_validate_go_by_them(tmp_path, forge, values, capsys):
    await _check(Source(values, tmp_path))
    said = "".join(capsys.readouterr())
    assert "own has groups of 6 under second, third, in subprocess" in said
    assert (await validate(Source(values, tmp_path), forge)).sound == 4


def test_try_takes_the_taskset_that_has_the_harness(tmp_path, values, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tried = rf.try_rollout(values, harness="third", script=lambda _: rf.Message.of("assistant", "yes"))
    assert (tried.trace.messages[0].text, tried.trace.calls[0].sampling.temperature) == ("own 0", 0.5)


def test_own_keys_are_laid_over_the_runs_and_survive_storing(tmp_path, values):
    values |= {"runtime": {"id": "bubblewrap", "limits": "ignore"}, "limits": {"max_turns": 9}}
    config = Config.load(Source(with_own(values, runtime={"image": "python"}), tmp_path))
    again = Config.load(Source(json.loads(json.dumps(config.resolved(tmp_path))), tmp_path))
    for own in (config.of("own"), again.of("own")):
        assert (own.sampling.max_tokens, own.limits.max_turns, own.limits.max_tokens) == (50, 9, 3)
        assert (own.runtime.limits, own.runtime.image) == ("ignore", "python")
        assert own.runtime._hidden == config.runtime._hidden
    assert (config.of("plain").runtime.image, config.of("plain").limits.max_tokens) == (None, None)


def test_a_tool_may_still_be_called_run(tmp_path, values):
    config = Config.load(Source(values | {"tasksets": [{"id": "tasks.py:Tool", "run": {"group_size": 3}}]}, tmp_path))
    assert (config.tasksets[0].run(), config.largest_group) == ("ran", 3)


@pytest.mark.parametrize(
    ("own", "said"),
    [
        ({"group_sise": 2}, "tasksets.1.run: unknown key 'group_sise' .did you mean 'group_size'"),
        ({"sampling": {"temperature": 9}}, "tasksets.1.run.sampling.temperature: input should be less"),
        ({"harnesses": ["nope"]}, "tasksets.1.run.harnesses.0.id: 'nope' is not among the installed"),
        ({"harnesses": ["chat", "chat"]}, "2 harnesses are called 'chat'"),
        ({"harnesses": []}, "tasksets.1.run.harnesses: .* at least 1"),
        ({"runtime": {"id": "subprocess", "nope": 1}}, "tasksets.1.run.runtime: unknown key 'nope'"),
    ],
)
def test_a_bad_key_is_named(tmp_path, values, own, said):
    with pytest.raises(ConfigError, match=said):
        Config.load(Source(with_own(values, **own), tmp_path))
