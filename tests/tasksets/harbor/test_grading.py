"""Harbor tasks from set-up to score, in real containers."""

import errno

import pytest

from rollout_farm.errors import Failure
from rollout_farm.tasksets.harbor.verifier import parse_rewards
from tests.tasksets.harbor.folders import EXAMPLES, REWARD, passes_if, rewards, write_task

BUNDLED_TESTS = "FROM debian:bookworm-slim\nCOPY test.sh /tests/\n"


@pytest.mark.parametrize("text", ["", " \n", "nan", "inf", "1e999", "passed", "1\n1"])
def test_a_reward_file_without_one_finite_number_is_a_failure(text):
    with pytest.raises(Failure, match=r"grader: reward\.txt must hold finite numbers"):
        parse_rewards({"reward.txt": text})


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"reward": NaN}', '{"reward": "1"}', '{"reward": null}', "{"])
def test_a_broken_reward_json_is_a_failure_even_beside_a_sound_reward_txt(text):
    with pytest.raises(Failure, match=r"grader: reward\.json must hold finite numbers"):
        parse_rewards({"reward.json": text, "reward.txt": "1"})


@pytest.mark.heavy
async def test_the_examples_are_solved_by_their_solutions_and_by_nothing_less(play):
    outcomes = await play("oracle", "noop", "cheat", path=str(EXAMPLES))
    assert rewards(outcomes) == {
        (task, harness): float(harness == "oracle")
        for task in ("fix-median", "hello-file", "two-steps")
        for harness in ("oracle", "noop", "cheat")
    }
    assert [outcomes["two-steps", harness].metrics["steps"] for harness in ("oracle", "noop")] == [2, 1]
    assert "1 failed, 1 passed" in outcomes["fix-median", "cheat"].logs["verifier"]
    assert not any(outcome.metrics["forged_reward"] for outcome in outcomes.values())


@pytest.mark.heavy
async def test_the_fields_of_a_task_take_effect(play, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "s3cret-value")
    toml = """
    agent = { user = "nobody", timeout_sec = 100 }
    verifier = { user = "daemon", env = { KEY = "${JUDGE_KEY}" }, collect = [{ command = "touch /tmp/collected" }] }
    solution.env.WORD = "solved"
    [environment]
    workdir = "/tmp"
    env.SHARED = "shared"
    healthcheck = { command = "[ -e tried ] || ! touch tried", interval_sec = 0 }
    """
    test = """
    echo "$(cat agent given) $(whoami) $SHARED $KEY" $(ls collected tried /tests/*)
    echo '{"speed": 0.5, "style": 1}' >/logs/verifier/reward.json
    """
    files = {"environment/Dockerfile": None, "environment/given": "given", "tests/.harborignore": "x", "tests/x": ""}
    files["tests/test.sh"] = f"#!/bin/bash\n{test}".replace("\n", "\r\n")
    write_task(tmp_path / "tasks/all", toml, solve='printf "$(whoami) $WORD $SHARED [$KEY] " >agent', files=files)
    write_task(tmp_path / "tasks/ill", "environment.healthcheck = { command = 'false', interval_sec = 0 }")
    outcomes = await play("oracle", host_env=["JUDGE_KEY"], timeout_multiplier=2)
    assert rewards(outcomes) == {"all": 0.75, "ill": "setup: the healthcheck 'false' failed 3 times: "}
    logs = outcomes["all"].logs
    expected = "nobody solved shared [] given daemon shared ${JUDGE_KEY} /tests/test.sh collected tried\n"
    assert logs["verifier"] == expected
    assert "agent 200 s, verifier 1200 s" in logs["harbor"]
    assert "timeout_multiplier = 2" in logs["harbor"]
    assert outcomes["all"].metrics == {"speed": 0.5, "style": 1, "forged_reward": 0}


@pytest.mark.heavy
async def test_a_separate_verifier_gets_the_declared_artifacts_and_nothing_else(play, tmp_path):
    toml = """
    artifacts = [{ source = "/out", exclude = ["*.tmp"] }, "/missing", "/new/one.txt"]
    verifier.environment = { env = { WHERE = "apart" } }
    """
    files = {"tests/Dockerfile": BUNDLED_TESTS}
    solve = "mkdir -p /out/in /new; touch /out/in/{a,b.tmp} /new/{one,two}.txt /logs/artifacts/c"
    test = f"echo $WHERE $(find /out /new /logs/artifacts -type f); echo 1 >{REWARD}"
    write_task(tmp_path / "tasks/apart", toml, test, solve, files)
    outcome = (await play("oracle"))["apart"]
    assert (outcome.error, outcome.reward) == (None, 1)
    assert "The artifact /missing was not collected" in outcome.logs["verifier"]
    assert outcome.logs["verifier"].endswith("apart /out/in/a /new/one.txt /logs/artifacts/c\n")


@pytest.mark.heavy
async def test_an_artifact_that_a_full_node_cannot_take_is_no_zero(play, tmp_path, monkeypatch):
    def unpack(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("rollout_farm.runtimes.container.unpack", unpack)
    toml = "artifacts = ['/out']\nverifier.environment_mode = 'separate'"
    write_task(tmp_path / "tasks/apart", toml, passes_if("[ -e /out ]"), "touch /out")
    outcome = (await play("oracle"))["apart"]
    assert (outcome.reward, outcome.component) == (None, "sandbox") and "No space left" in outcome.error


@pytest.mark.heavy
async def test_steps_share_a_sandbox_but_not_their_tests(play, tmp_path):
    steps = "steps = [{ name = 'a' }, { name = 'b', min_reward = { reward = 0.75 } }, { name = 'c' }]"
    files = {f"steps/{name}/instruction.md": name for name in "abc"}
    files["steps/b/workdir/setup.sh"] = f"[ -e /tests ] || [ -e {REWARD} ] || echo 0.5 >/score"
    files["steps/b/tests/test.sh"] = f"cp /score {REWARD}"
    write_task(tmp_path / "tasks/mean", steps, files=files)
    write_task(tmp_path / "tasks/final", f"multi_step_reward_strategy = 'final'\n{steps}", files=files)
    assert rewards(await play("noop")) == {"mean": 0.75, "final": 0.5}


@pytest.mark.heavy
async def test_a_sidecars_evidence_reaches_a_separate_verifier(play, tmp_path):
    compose = """
    services:
      main: {depends_on: {web: {condition: service_healthy}}}
      web:
        image: debian:bookworm-slim
        command: [sh, -c, "python3 -m http.server 8123 2>/requests"]
        healthcheck: {test: [CMD, curl, -s, --noproxy, "*", "http://127.0.0.1:8123"], interval: 1s, retries: 60}
    """
    toml = """
    artifacts = [{ source = "/seen", service = "web" }]
    verifier.environment_mode = "separate"
    verifier.collect = [{ command = "cp /requests /seen", service = "web" }]
    """
    files = {"environment/docker-compose.yaml": compose, "tests/Dockerfile": BUNDLED_TESTS}
    write_task(tmp_path / "tasks/visit", toml, passes_if("grep -q /visited /seen"), "curl web:8123/visited", files)
    assert rewards(await play("oracle")) == {"visit": 1}


@pytest.mark.heavy
async def test_a_model_gets_each_steps_instruction_afresh(rig, base_image, tmp_path):
    files = {f"steps/{name}/instruction.md": f"Do {name}." for name in "ab"}
    write_task(tmp_path / "task", "steps = [{ name = 'a' }, { name = 'b' }]", files=files)
    tasksets = [{"id": "harbor", "path": "task", "image": base_image}]
    sections = {"harnesses": [{"id": "chat"}], "runtime": {"id": "docker"}, "run": {"group_size": 1}}
    run = await rig(script=lambda prompt: "Done.", tasksets=tasksets, **sections)
    [(outcome, trace)] = await run.play()
    branches = [[trace.messages[trace.nodes[at].message].text for at in trace.path(leaf)] for leaf in trace.leaves]
    assert (outcome.reward, branches) == (1, [["Do a.", "Done."], ["Do b.", "Done."]])


@pytest.mark.heavy
async def test_a_task_runs_under_bubblewrap_too(play, tmp_path, bubblewrap_runtime):
    write_task(tmp_path / "tasks/plain", test=passes_if("[ -e /made ]"), solve="touch /made")
    assert rewards(await play("oracle", "noop", runtime="bubblewrap")) == {("plain", "oracle"): 1, ("plain", "noop"): 0}
