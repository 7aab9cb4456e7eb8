"""One attempt from set-up to score: what is the agent's doing is scored, and the rest is a failure."""

import asyncio
import textwrap
from contextlib import closing, suppress
from pathlib import Path

import pytest

from rollout_farm.testing.engine import Say
from tests.conversations import call, in_turn

TASKSET = """
import asyncio, os
import rollout_farm as rf
from rollout_farm.errors import Failure

class Listed(rf.Task):
    answer: list

class Mine(rf.Taskset):
    count: int = 1

    def tasks(self):
        for n in range(self.count):
            yield rf.Task(id=str(n), prompt=f"Task {n}.", answer="Done.")

    @rf.reward(isolated=False)
    def correct(self, task, trace):
        return trace.last_reply == task.answer
"""
FOREVER = call("bash", command="true")


@pytest.fixture
def play(rig, tmp_path):
    """`methods` are added to the taskset, and `harness` is an id or the body of a harness's `run`."""

    async def play(script, methods="", harness="chat", count=1, **sections):
        source = TASKSET + textwrap.indent(textwrap.dedent(methods), "    ")
        if not harness.isalpha():
            body = textwrap.indent(textwrap.dedent(harness), " " * 8)
            source += f"\nclass Own(rf.Harness):\n    async def run(self, assignment):\n{body}\n"
            harness = "mine.py:Own"
        (tmp_path / "mine.py").write_text(source)
        tasksets = [{"id": "mine.py:Mine", "count": count}]
        play.farm = await rig(script, tasksets=tasksets, harnesses=[{"id": harness}], **sections)
        played = await play.farm.play()
        return played[0] if len(played) == 1 else played

    return play


ASK = """
from rollout_farm.harnesses.model import ask
from rollout_farm.trace.messages import Tools
await ask(assignment, assignment.prompt, Tools())
"""


def blame(outcome):
    assert (outcome.status, outcome.reward) == ("failed", None)
    return outcome.component


async def test_set_up_tools_rewards_and_metrics_share_an_attempts_state(play):
    methods = '''
    system_prompt: str | None = "Be exact."

    async def setup(self, state, sandbox):
        state["total"] = 10
        await sandbox.write_file("note", "from set-up")

    @rf.tool
    def add(self, amount: int, state) -> int:
        """Add to the total."""
        state["total"] += amount
        return state["total"]

    @rf.reward(weight=0.5, isolated=False)
    async def noted(self, sandbox):
        return await sandbox.read_file("note") == b"from set-up"

    @rf.metric(isolated=False)
    def total(self, state):
        return state["total"]
    '''
    outcome, trace = await play(in_turn(call("add", amount=5), call("missing"), "Done."), methods)
    assert (outcome.reward, outcome.rewards, outcome.metrics) == (1.5, {"correct": 1, "noted": 1}, {"total": 15})
    assert [message.text for message in trace.conversation[:4]] == ["Be exact.", "Task 0.", "", "15"]
    assert "missing" in trace.conversation[5].text
    assert (outcome.stop, play.farm.audit().problems) == ("done", [])


async def test_the_turn_limit_stops_the_agent_and_it_is_scored(play):
    outcome, trace = await play(lambda prompt: FOREVER, harness="bash", limits={"max_turns": 3})
    assert (outcome.status, outcome.reward, outcome.stop, trace.num_turns) == ("scored", 0, "max_turns", 3)
    assert trace.conversation[-1].role == "tool"


async def test_the_token_limit_is_never_passed(play):
    outcome, _ = await play(lambda prompt: FOREVER, harness="bash", limits={"max_tokens": 100})
    assert (outcome.status, outcome.stop, outcome.receipt.output_tokens) == ("scored", "max_tokens", 100)


async def test_a_last_reply_that_the_token_limit_cut_is_not_called_done(play):
    outcome, _ = await play(lambda prompt: "on and " * 99, limits={"max_tokens": 10})
    assert (outcome.status, outcome.stop) == ("scored", "max_tokens")
    assert [(mishap.kind, mishap.count) for mishap in outcome.mishaps] == [("cut_off", 1)]


AT_ONCE = "await asyncio.gather(*(ask(assignment, assignment.prompt, Tools()) for _ in range(3)))"


async def test_concurrent_calls_that_reach_the_turn_limit_are_scored(play):
    outcome, trace = await play(lambda prompt: Say("Done.", delay=0.1), harness=ASK + AT_ONCE, limits={"max_turns": 3})
    assert (outcome.reward, outcome.stop, trace.num_turns) == (1, "max_turns", 3)


async def test_concurrent_calls_held_for_a_stop_condition_get_different_seeds(play):
    await play(lambda prompt: "Done.", "@rf.stop(isolated=False)\ndef never(self):\n    return False", ASK + AT_ONCE)
    assert len({asked.sampling.seed for asked in play.farm.engine.requests}) == 4


@pytest.mark.heavy
async def test_the_time_limit_counts_the_agents_time_and_not_the_engines(play):
    slow_engine, _ = await play(lambda prompt: Say("Done.", delay=3), limits={"timeout": 2})
    slow_agent, _ = await play(lambda prompt: call("bash", command="sleep 600"), harness="bash", limits={"timeout": 2})
    assert (slow_engine.stop, slow_engine.reward) == ("done", 1)
    assert (slow_agent.stop, slow_agent.reward) == ("timeout", 0)


async def test_a_stop_condition_sees_the_latest_tool_result(play):
    methods = """
    @rf.stop(isolated=False)
    def found(self, trace):
        return trace.conversation[-1].text == "2"
    """
    script = in_turn(*(call("bash", command=f"echo {n}") for n in (1, 2, 3)))
    outcome, trace = await play(script, methods, harness="bash")
    assert (outcome.status, outcome.stop, outcome.logs["stop"], trace.num_turns) == ("scored", "condition", "found", 2)


async def test_an_agent_that_crashes_is_scored(play):
    outcome, _ = await play(lambda prompt: "Done.", harness=ASK + "return rf.Exit(crashed=True, log='segfault')")
    assert (outcome.reward, outcome.stop, outcome.logs["harness"]) == (1, "crashed", "segfault")
    assert [(mishap.kind, mishap.cause) for mishap in outcome.mishaps] == [("crash", "Own: segfault")]


async def test_a_context_that_overflows_is_scored(play):
    script = in_turn(call("bash", command="x"), "Done.")
    methods = "@rf.tool\ndef bash(self, command: str) -> str:\n    'Run.'\n    return 'long ' * 500\n"
    outcome, _ = await play(script, methods, model={"context_window": 600})
    assert (outcome.status, outcome.reward, outcome.stop) == ("scored", 0, "context_full")


async def test_an_engine_error_is_a_failure_and_never_a_zero(play):
    outcome, trace = await play(in_turn(FOREVER, Say("on fire", status=500)), harness="bash", model={"retries": 0})
    assert (blame(outcome), outcome.retry, trace.num_turns) == ("engine", True, 1)
    assert "on fire" in outcome.error
    assert play.farm.run.samples().num_rows == 0


async def test_an_engine_that_refuses_our_own_request_is_a_failure_and_not_a_crash(play):
    outcome, _ = await play(in_turn(FOREVER, Say("out of vocabulary", status=400)), harness="bash")
    assert blame(outcome) == "engine"


@pytest.mark.parametrize(("shortest", "component"), [(0, "engine"), (3600, None)])
async def test_an_agent_that_crashes_on_its_clients_timeout_is_not_scored(play, monkeypatch, shortest, component):
    monkeypatch.setattr("rollout_farm.proxy.proxy._SHORTEST_CLIENT_TIMEOUT", shortest)
    impatient = """
from tests.rollout.test_attempt import hang_up
await hang_up(ask(assignment, [rf.Message.of("user", "Slow.")], Tools()))
return rf.Exit(crashed=True)
"""

    async def hang_up(call):
        """Once the engine has the call, and until the proxy has noticed."""
        calling = asyncio.create_task(call)
        [slot] = play.farm.host.proxy._open_traces.values()
        async with asyncio.timeout(120):
            while not slot.recording.gave_up_after:
                if len(play.farm.engine.requests) == 2:
                    calling.cancel()
                await asyncio.sleep(0.01)

    monkeypatch.setattr("tests.rollout.test_attempt.hang_up", hang_up, raising=False)
    outcome, _ = await play(lambda prompt: Say("Done.", delay=600 * ("Slow." in prompt.text)), harness=ASK + impatient)
    assert (outcome.component, outcome.reward) == (component, None if component else 1)


async def test_a_fault_in_writing_a_reply_is_the_proxys_and_not_a_crash(play, monkeypatch):
    monkeypatch.setattr("rollout_farm.dialects.chat.Chat.reply_body", lambda *_: 1 / 0)
    outcome, _ = await play(lambda prompt: "Done.")
    assert (blame(outcome), "ZeroDivisionError" in outcome.error) == ("proxy", True)


async def test_a_harness_that_exits_the_process_fails_its_own_rollout_only(play):
    outcome, _ = await play(lambda prompt: "Done.", harness="raise SystemExit(3)")
    assert (blame(outcome), "sys.exit(3)" in outcome.error) == ("harness", True)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "command", ['rm -rf "$PWD"', "kill -9 $$", "true " + "hello" * 30_000], ids=["rm", "kill", "long"]
)
async def test_what_a_command_does_to_its_own_shell_is_scored(play, command):
    outcome, _ = await play(in_turn(call("bash", command=command), FOREVER, "Done."), harness="bash")
    assert (outcome.reward, outcome.stop) == (1, "done"), outcome.error


async def test_an_engine_error_that_the_harness_swallows_is_still_a_failure(play):
    swallowing = (
        ASK + "try:\n    await ask(assignment, [rf.Message.of('user', 'Fail.')], Tools())\nexcept Exception:\n    pass"
    )
    replies = iter(["Done."])
    assert (
        blame((await play(lambda _: next(replies, Say(status=500)), harness=swallowing, model={"retries": 0}))[0])
        == "engine"
    )


async def test_a_harness_that_never_calls_the_model_is_a_failure(play):
    outcome, _ = await play(lambda prompt: "Done.", harness="return rf.Exit(log='no such flag')")
    assert blame(outcome) == "harness"
    assert "without calling the model. no such flag" in outcome.error


async def test_a_prompt_too_long_for_the_model_fails_once_and_says_so(play):
    outcome, _ = await play(lambda prompt: "Done.", model={"context_window": 5})
    assert (blame(outcome), outcome.retry) == ("harness", False)
    assert "too long" in outcome.error


@pytest.mark.heavy
@pytest.mark.parametrize("harness", ["bash", ASK * 3 + "return rf.Exit(crashed=True)"], ids=["noticed", "unnoticed"])
async def test_a_container_removed_mid_run_is_blamed_and_the_agent_is_not_run_again_in_place(play, base_image, harness):
    import docker

    def script(prompt):
        if len(play.farm.engine.requests) == 3:
            with closing(docker.from_env()) as engine:
                [container] = engine.containers.list()
                container.remove(force=True)
        return FOREVER

    outcome, trace = await play(script, harness=harness, runtime={"id": "docker", "image": base_image})
    assert (blame(outcome), outcome.retry, trace.num_turns) == ("sandbox", True, 3)


@pytest.mark.parametrize(
    ("methods", "component"),
    [
        ("def setup(self):\n    raise ValueError('no data')", "setup"),
        ("async def setup(self):\n    await asyncio.sleep(600)", "setup"),
        ("@rf.reward(isolated=False)\ndef other(self):\n    raise ValueError('no data')", "grader"),
        ("@rf.reward(isolated=False)\ndef other(self):\n    return float('nan')", "grader"),
    ],
)
async def test_users_code_that_fails_is_blamed_by_stage(play, methods, component):
    limits = {"setup_timeout": 0.2} if "sleep" in methods else {}
    assert blame((await play(lambda prompt: "Done.", methods, limits=limits))[0]) == component


async def test_a_taskset_that_fails_before_the_agent_runs_is_never_a_zero(play):
    unplayed = "async def conduct(self, attempt):\n    raise ValueError('no data')"
    assert blame((await play(lambda prompt: "Done.", unplayed))[0]) == "grader"


@pytest.mark.parametrize(
    "conduct",
    [
        "try:\n        await attempt.run_agent('Go.')\n    except Exception:\n        pass",
        "async with asyncio.TaskGroup() as group:\n        group.create_task(attempt.run_agent('Go.'))",
    ],
    ids=["caught", "grouped"],
)
async def test_a_failure_stands_whatever_the_taskset_makes_of_it(play, conduct):
    methods, harness = f"async def conduct(self, attempt):\n    {conduct}", ASK + "raise Failure('sandbox', 'it died')"
    outcome, _ = await play(lambda prompt: "Done.", methods, harness)
    assert (blame(outcome), outcome.error) == ("sandbox", "sandbox: it died")


async def test_a_runtime_that_raises_after_the_agent_is_not_taken_for_the_grader(play):
    harness = ASK + "assignment.sandbox.alive = lambda: 1 / 0"
    outcome, _ = await play(lambda prompt: "Done.", "async def setup(self, sandbox): pass", harness)
    assert (blame(outcome), "ZeroDivisionError" in outcome.error) == ("sandbox", True)


async def test_a_cancelled_attempt_leaves_no_process_or_folder(play, tmp_path):
    mark = tmp_path / "mark"
    playing = asyncio.create_task(
        play(
            lambda prompt: call("bash", command=f"echo $$ $PWD > {mark}.new; mv {mark}.new {mark}; sleep 600"),
            harness="bash",
        )
    )
    while not mark.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    playing.cancel()
    await asyncio.wait([playing])
    pid, folder = mark.read_text().split()
    assert not Path(folder).exists()
    with suppress(FileNotFoundError, ProcessLookupError):
        assert Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"


@pytest.mark.heavy
async def test_each_rollout_and_turn_has_its_own_seed_and_a_run_repeats_them(play):
    seeds = []
    for seed in (1, 1, 2):
        await play(in_turn(FOREVER, "Done."), harness="bash", run={"group_size": 2, "seed": seed})
        seeds.append({asked.sampling.seed for asked in play.farm.engine.requests})
    assert (len(seeds[0]), seeds[0] == seeds[1], seeds[0] & seeds[2]) == (4, True, set())


async def test_a_long_log_is_kept_up_to_its_limit(play, monkeypatch):
    methods = """
    @rf.metric(isolated=False)
    def wordy(self, attempt):
        attempt.logs["mine"] = "x" * 1_200_000
        return 0
    """
    await play(lambda prompt: "Done.", methods)
    assert [len(outcome.logs["mine"]) for outcome in play.farm.run.outcomes(logs=True)] == [1_200_000]
    monkeypatch.setattr("rollout_farm.rollout.outcomes.MAX_LOG_CHARACTERS", 200_000)
    assert "[1,000,000 characters left out]" in (await play(lambda prompt: "Done.", methods))[0].logs["mine"]


async def test_oracle_and_noop_need_no_model(play):
    assert [(await play(None, harness=name))[0].reward for name in ("oracle", "noop")] == [1, 0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("sections", "stop"),
    [({}, "done"), ({"limits": {"max_turns": 1}}, "max_turns"), ({"model": {"context_window": 40}}, "context_full")],
)
async def test_the_documented_harness_is_scored_even_where_a_limit_makes_its_sdk_raise(rig, tmp_path, sections, stop):
    page = (Path(__file__).parents[2] / "docs/harnesses.md").read_text()
    (tmp_path / "mine.py").write_text(TASKSET + page.split("```python")[1].split("```")[0])
    parts = {"tasksets": [{"id": "mine.py:Mine"}], "harnesses": [{"id": "mine.py:Twice"}]}
    [(outcome, _)] = await (await rig(lambda prompt: "Done.", **parts, **sections)).play()
    assert (outcome.reward, outcome.stop) == (1, stop)


async def test_the_weights_are_stored_and_so_is_an_answer_of_any_type_without_its_secrets(play):
    methods = """
        def tasks(self):
            yield Listed(id="0", prompt="Go.", answer=[7, "a-long-secret-value"])

        def secrets(self):
            return {"KEY": "a-long-secret-value"}

        @rf.reward(weight=0.25, isolated=False)
        def polite(self, trace):
            return 1
    """
    await play(lambda _: "Hello", methods)
    (outcome,) = play.farm.run.outcomes()
    assert (outcome.reward, outcome.weights) == (0.25, {"correct": 1, "polite": 0.25})
    assert outcome.answer.startswith("[7, ") and "secret" not in outcome.answer
