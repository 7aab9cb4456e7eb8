import pytest

from rollout_farm.harnesses.react import SUMMARISE
from tests.conversations import call, causes, in_turn


@pytest.fixture
def play(rig, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Work.", "answer": "Done."}')

    async def play(script, harness=None, **sections):
        tasksets = [{"id": "table", "path": "tasks.jsonl"}]
        play.farm = await rig(script, tasksets=tasksets, harnesses=[{"id": "bash", **(harness or {})}], **sections)
        [(outcome, trace)] = await play.farm.play()
        return outcome, trace

    return play


def results(trace):
    return [message.text for message in trace.conversation if message.role == "tool"]


async def test_the_model_sees_output_exit_status_and_its_own_mistakes(play, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "leaked")
    outcome, trace = await play(
        in_turn(
            call("bash", command="echo kept > file; echo out$PROVIDER_KEY; echo err >&2; exit 3"),
            call("bash", command="cat file"),
            call("bash", cmd="ls") + call("python") + call("bash", command="\0"),
            "Done.",
        )
    )
    seen = results(trace)
    assert seen[:2] == ["out\nerr\n[exit status 3]", "kept"]
    assert [text.split(":")[0] for text in seen[2:]] == ["Error"] * 3
    assert (outcome.reward, outcome.receipt.malformed_calls, len(trace.leaves)) == (1, 1, 1)


@pytest.mark.heavy
async def test_a_command_is_bounded_in_time_and_output(play):
    _, trace = await play(in_turn(call("bash", command="yes"), "Done."), {"command_timeout": 0.5, "max_output": 200})
    [text] = results(trace)
    assert len(text) < 400
    assert text.endswith("[killed after 0.5 seconds]")


@pytest.mark.heavy
@pytest.mark.parametrize("overflows", [False, True], ids=["by-usage", "by-overflow"])
async def test_a_full_context_is_summarised_into_a_new_branch(play, overflows):
    def script(prompt):
        if SUMMARISE in prompt.text:
            return "I printed things."
        return "Done." if "I printed things." in prompt.text else call("bash", command="seq 1000 1100")

    outcome, trace = await play(script, {"compact_at": 0.99 if overflows else 0.6}, model={"context_window": 2500})
    assert (outcome.reward, outcome.stop, causes(trace)[-1]) == (1, "done", "compaction")
    assert any(made.error for made in trace.calls) == overflows
    assert [message.role for message in trace.conversation] == ["system", "user", "user", "assistant"]
    samples = play.farm.run.samples()
    assert samples.num_rows == len(trace.leaves) >= 2
    assert sum(map(sum, samples["loss_mask"].to_pylist())) == outcome.receipt.output_tokens
    assert play.farm.audit().problems == []
