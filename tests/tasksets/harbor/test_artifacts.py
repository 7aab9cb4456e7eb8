"""What a task names as artifacts is stored with its score."""

import errno

import pytest

from rollout_farm.rollout import artifacts
from rollout_farm.trace.secrets import Secrets
from tests.tasksets.harbor.folders import REWARD, write_task

DECLARED = """
artifacts = [{ source = "/out", exclude = ["*.tmp"] }, { source = "/one", destination = "as/two" }, "/missing", "/big"]
"""
SOLVE = r"""
mkdir -p /out/in; printf '\377\0' >/out/in/a; touch /out/b.tmp /undeclared; ln -s in/a /out/link
echo 1 >/one; echo c >/logs/artifacts/c; head -c 20000000 /dev/zero >/big
"""
KEPT = {"out/in/a": b"\xff\0", "as/two": b"1\n", "logs/artifacts/c": b"c\n"}


@pytest.mark.heavy
async def test_they_are_read_back_byte_for_byte_and_only_when_asked_for(rig, base_image, tmp_path):
    for name, more in {"shared": "", "apart": "verifier.environment_mode = 'separate'"}.items():
        write_task(tmp_path / "tasks" / name, DECLARED + more, f"echo 1 >{REWARD}", SOLVE)
    files = {"steps/a/instruction.md": "a", "steps/a/solution/solve.sh": "echo 1 >/one"}
    write_task(tmp_path / "tasks/steps", "steps = [{ name = 'a', artifacts = ['/one'] }]", files=files)
    run = await rig(
        script=lambda prompt: "",
        tasksets=[{"id": "harbor", "path": "tasks", "image": base_image}],
        harnesses=[{"id": "oracle"}],
        runtime={"id": "docker"},
    )
    await run.play()
    outcomes = {outcome.identity.task_id: outcome for outcome in run.run.outcomes(logs=True, artifacts=True)}
    assert {id: (outcome.reward, outcome.artifacts) for id, outcome in outcomes.items()} == {
        "shared": (1, KEPT),
        "apart": (1, KEPT),
        "steps": (1, {"a/one": b"1\n"}),
    }
    assert outcomes["shared"].logs["artifacts"].endswith(" bytes: big")
    assert "The artifact /missing was not collected" in outcomes["shared"].logs["verifier"]
    assert not any(outcome.artifacts for outcome in run.run.outcomes(logs=True))


@pytest.mark.heavy
async def test_a_node_that_cannot_take_them_leaves_the_reward_as_it_is(play, tmp_path, monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("rollout_farm.runtimes.container.unpack", download)
    write_task(tmp_path / "tasks/shared", "artifacts = ['/one']", f"echo 1 >{REWARD}", "touch /one")
    outcome = (await play("oracle"))["shared"]
    assert (outcome.reward, outcome.artifacts) == (1, {})
    assert "The artifacts were not kept" in outcome.logs["verifier"]


def test_they_are_bounded_and_hold_no_secret(monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_FILES", 2)
    kept, secrets = artifacts.Artifacts(), Secrets({"KEY": "sk-12345678"})
    for name, content in [("a", b"old"), ("b", b"\xffsk-12345678"), ("c", b""), ("a", b"new")]:
        kept.add(name, content, secrets)
    assert kept.files == {"a": b"new", "b": b"\xff[masked KEY]"}
    assert kept.log.startswith("1 left out") and kept.log.endswith(": c")
