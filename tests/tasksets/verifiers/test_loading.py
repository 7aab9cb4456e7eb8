"""What is said before the run about an interpreter, a package or an environment that cannot work."""

import subprocess
import sys

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.tasksets.verifiers.translation import task_from


@pytest.fixture
def refusal(tmp_path):
    def refusal(**values):
        with pytest.raises(ConfigError) as raised:
            next(load_taskset({"id": "verifiers", **values}, tmp_path, "tasksets.0").tasks())
        return str(raised.value)

    return refusal


@pytest.fixture
def bare(tmp_path_factory):
    """An interpreter with no packages, or with just the record of a version of verifiers."""

    def bare(version=None):
        venv = tmp_path_factory.mktemp("bare")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        if version:
            record = next(venv.glob("lib/*/site-packages")) / f"verifiers-{version}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Name: verifiers\nVersion: {version}\n")
        return str(venv / "bin/python")

    return bare


def test_loading_the_config_starts_nothing(tmp_path):
    values = {"id": "verifiers", "env": "owner/some-env@1.0", "python": "nowhere/python", "shuffle": True}
    assert load_taskset(values, tmp_path, "tasksets.0").label == "some-env"


@pytest.mark.parametrize("version", ["0.2.1", "0.3.1"])
def test_a_v1_taskset_under_an_older_release_is_refused_by_name(refusal, bare, tmp_path, version):
    (tmp_path / "sums.py").write_text("__all__ = []")
    assert f"a v1 taskset does not run here under verifiers {version}" in refusal(env="sums", python=bare(version))


def test_a_name_that_is_no_environments_is_refused(refusal):
    assert "tasksets.0.env: './my env.py' is not an environment's name" in refusal(env="./my env.py")


def test_a_missing_interpreter_names_the_command_that_makes_one(refusal, tmp_path):
    said = refusal(env="gsm8k", python="nowhere/python")
    assert f"cannot run {tmp_path}/nowhere/python: No such file" in said and "uv venv" in said


def test_a_program_that_is_no_interpreter_is_said_to_have_ended(refusal):
    assert "the environment's process ended" in refusal(env="gsm8k", python="/bin/false")


def test_missing_verifiers_names_the_command_that_installs_it(refusal, bare):
    python = bare()
    assert f"uv pip install --python {python} verifiers" in refusal(env="gsm8k", python=python)


@pytest.mark.parametrize("version", ["0.1.2.post0", "0.5.0", "1.0"])
def test_an_unsupported_version_is_named(refusal, bare, version):
    assert f"has verifiers {version}, and only" in refusal(env="gsm8k", python=bare(version))


def test_a_missing_environment_names_the_command_that_installs_it(refusal, bare):
    said = refusal(env="primeintellect/gsm8k", python=bare("0.3.1"))
    assert "no module 'gsm8k'. Run: prime env install primeintellect/gsm8k" in said


@pytest.mark.heavy
def test_an_older_environment_under_the_newer_library_names_the_version_to_install(refusal, v1_python):
    assert f"uv pip install --python {v1_python} 'verifiers==0.3.1'" in refusal(env="mixed_bag", python=v1_python)


def listed(**sandbox):
    resources = {"cpu": None, "memory": None, "gpu": None} | sandbox.pop("resources", {})
    asked = {"needed": False, "container": False, "image": None, "workdir": None, "resources": resources}
    asked |= {"network_allow": ["*"], "network_block": [], **sandbox}
    return {"id": "t", "prompt": [], "answer": None, "row": "{}", "sandbox": asked}


def test_a_v1_tasks_needs_become_its_sandbox():
    assert task_from(listed()).sandbox is None
    spec = task_from(listed(image="python:3.12", workdir="/app", resources={"cpu": 2, "memory": 1.5})).sandbox
    assert (spec.image, spec.workdir, spec.cpus, spec.memory_mb) == ("python:3.12", "/app", 2, 1536)
    assert spec.network["agent"].mode == "open"
    assert task_from(listed(network_allow=[])).sandbox.network["agent"].mode == "none"
    assert task_from(listed(network_allow=["example.com"])).sandbox.network["grading"].hosts == ("example.com",)


@pytest.mark.parametrize(
    ("asked", "said"), [({"network_block": ["example.com"]}, "network_block"), ({"resources": {"gpu": "A100"}}, "GPU")]
)
def test_a_need_that_no_sandbox_meets_is_refused(asked, said):
    with pytest.raises(ConfigError, match=f"task 't': .*{said}"):
        task_from(listed(**asked))


@pytest.mark.heavy
def test_tools_that_verifiers_would_ignore_are_refused_by_name(refusal, v1_python):
    assert "Find.tools is from verifiers 0.2" in refusal(env="pantry", python=v1_python)


@pytest.mark.heavy
def test_a_harness_that_the_config_chose_is_not_swapped_for_ours(refusal, v1_python):
    chosen = {"agent": {"harness": {"id": "codex"}}}
    assert "it needs verifiers' CodexHarness" in refusal(env="echoes", python=v1_python, env_config=chosen)
