import json
import re

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.masking import masked, without_masked_entries
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.resume.same_run import check_same_run

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]

SECRET = "hunter2-xyzzy"


def sections(secret=SECRET):
    env = {"NAME": secret}
    model = {"name": "a/model", "engine": "vllm", "env": env, "args": ["--hf-token", secret, f"--hf_token={secret}"]}
    return {
        "model": model,
        "models": {"env": model},
        "tasksets": [
            {"id": "openenv", "url": "http://127.0.0.1:1", "seeds": 1, "reset": {"env": env}},
            {"id": "verifiers", "env": "gsm8k", "args": {"judge_api_key": secret, "headers": env, "level": "hard"}},
        ],
        "harnesses": [{"id": "codex", "env": env, "config": {"any": {"thing": [secret]}}}],
        "program": {"id": "best-of-n", "solver": {"harness": {"id": "claude-code", "config": {"helper": secret}}}},
        "run": {"output": "out"},
    }


def resolved(values, folder):
    return {"command": "eval", "config": Config.load(Source(values, folder)).resolved(folder)}


def test_no_value_that_may_be_a_key_is_stored(tmp_path):
    stored = resolved(sections(), tmp_path)["config"]
    assert SECRET not in json.dumps(stored)
    assert re.fullmatch(r"<masked \w{6}>", stored["model"]["env"]["NAME"])
    verifiers = stored["tasksets"][1]
    assert (verifiers["env"], verifiers["args"]["level"], stored["models"]["env"]["name"]) == (
        "gsm8k",
        "hard",
        "a/model",
    )
    assert masked(stored) == stored
    assert without_masked_entries(stored)["model"] == stored["model"] | {"env": {}, "args": ["--hf-token"]}


@pytest.mark.parametrize("value", ["https://me:hunter2@example.org/tasks.git", {"env": ["A=hunter2"]}])
def test_a_password_in_a_url_or_a_list_of_variables_is_masked(value):
    assert "hunter2" not in json.dumps(masked({"tasksets": [{"source": value}]}))


@pytest.mark.parametrize(
    ("section", "refusal"), [("model", None), ("harnesses", r"harnesses\.0\.env"), ("tasksets", r"tasksets\.0\.reset")]
)
def test_a_resumed_run_notices_a_changed_value_without_showing_it(tmp_path, section, refusal):
    before = resolved(sections(), tmp_path)
    check_same_run(before, resolved(sections(), tmp_path), "the run")
    after = resolved(sections() | {section: sections("hunter3")[section]}, tmp_path)
    if refusal is None:
        check_same_run(before, after, "the run")
    else:
        with pytest.raises(ConfigError, match=refusal) as raised:
            check_same_run(before, after, "the run")
        assert "hunter" not in str(raised.value)


def test_a_run_that_was_stored_unmasked_resumes(tmp_path):
    old, now = (resolved(sections(), tmp_path) for _ in range(2))
    old["config"]["harnesses"][0]["env"] = {"NAME": SECRET}
    check_same_run(old, now, "the run")
    old["config"]["harnesses"][0]["env"] = {"NAME": "other"}
    with pytest.raises(ConfigError, match="masked"):
        check_same_run(old, now, "the run")


def test_a_mask_is_never_taken_for_the_value(tmp_path):
    with pytest.raises(ConfigError, match=r"model\.args\.1 was masked"):
        Config.load(Source(resolved(sections(), tmp_path)["config"], tmp_path))


def test_a_value_of_the_wrong_type_is_not_printed(tmp_path):
    with pytest.raises(ConfigError, match=r"model\.env\.PIN: input should be a valid string$"):
        Config.load(Source({"model": {"name": "m", "env": {"PIN": 1234}}, "run": {"output": "out"}}, tmp_path))
