"""Our fault is never scored, and an agent cannot pass its own doing off as ours."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import pytest
from aiohttp import web

from rollout_farm.engines import retrying
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ApiError, ConfigError, Failure, RunError, Unexplained
from rollout_farm.proxy import proxy, server
from rollout_farm.proxy.answerers import check_takes_images
from rollout_farm.proxy.control import Open, Seal
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.testing.engine import Say, ScriptedEngine
from rollout_farm.trace.messages import Message, ToolCall
from rollout_farm.trace.outcome import Identity
from tests.conversations import TOOLS, call, hosted, in_turn, post, reply_to, result, user
from tests.engines.calls import until
from tests.fixtures.rig import Agent
from tests.judges import court

TASKS = '''
import rollout_farm as rf

class Tasks(rf.Taskset):
    def tasks(self):
        yield rf.Task(id="0", prompt="Go.")

    @rf.tool
    def look(self, state) -> rf.Image:
        """Take a screenshot."""
        state["looks"] = state.get("looks", 0) + 1
        return rf.Image("data:image/png;base64," + f"{state['looks']:04}" * 5000)

    @rf.reward(isolated=False)
    def done(self, trace):
        return trace.last_reply == "Done."
'''
PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}


class Refusal(Exception):
    """Raised by a script: a status, a message, and further fields of the error."""

    def __init__(self, status, message, **fields):
        self.response = web.json_response({"error": {"message": message, **fields}}, status=status)


class Provider(ScriptedEndpoint):
    async def _answer(self, dialect, http):
        try:
            return await super()._answer(dialect, http)
        except Refusal as refusal:
            return refusal.response


def turns(request):
    return sum(message.role == "assistant" for message in request.messages)


def working(request, tool="bash", arguments='{"command": "echo poison"}', calls=1):
    if turns(request) >= calls:
        return Message.of("assistant", "Done.")
    return Message("assistant", tool_calls=(ToolCall(f"c{turns(request)}", tool, arguments),))


def refusing(when, *error, **fields):
    def script(request):
        if when(request):
            raise Refusal(*error, **fields)
        return working(request)

    return script


def poisoned(request):
    return any("poison" in message.text for message in request.messages)


@pytest.fixture
async def farm(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_BACKOFF", 0.001)
    (tmp_path / "tasks.py").write_text(TASKS)
    async with AsyncExitStack() as stack:

        async def start(script, harness="bash", dialect="chat", **sections):
            api = await stack.enter_async_context(Provider(script))
            work = {"tasksets": [{"id": "tasks.py:Tasks"}], "harnesses": [{"id": harness}]}
            return await rig(model=hosted(api, dialect), runtime={"id": "subprocess"}, **work, **sections)

        yield start


async def played(farm):
    [(outcome, _)] = await (await farm).play()
    return outcome


async def installed(farm, shares_key=True):
    """An open trace whose agent has had one turn, and the history that it would send next."""
    opened = await farm.client.open(Open(Identity("a", "a", 1, "a", "task", "", "set", "h"), 7, shares_key=shares_key))
    agent = Agent(f"{farm.host.address.agents}/r/a", opened.key, opened.model, None, farm)
    reply = await reply_to(agent, [user("Go.")], tools=TOOLS)
    return agent, [user("Go."), reply, result(reply, "fine")]


async def failure_of(agent, stop="crashed"):
    error = (await agent.rig.client.seal(Seal("a", stop))).error
    return error and (type(error), error.component)


@pytest.mark.heavy
@pytest.mark.parametrize("dialect", ["chat", "messages"])
@pytest.mark.parametrize(
    ("error", "component"),
    [
        ((400, "You have reached your specified API usage limits."), "account"),
        ((403, "This key is disabled"), "account"),
        ((400, "Provider returned error"), "engine"),
        ((400, "Words that nobody has seen before"), "engine"),
        ((413, "Request Entity Too Large"), "engine"),
    ],
)
async def test_a_providers_refusal_of_the_second_turn_is_no_reward(farm, error, component, dialect):
    run = await farm(refusing(turns, *error), dialect=dialect)
    with pytest.raises(RunError, match=error[1]) if component == "account" else nullcontext():
        await run.play()
    [outcome] = run.outcomes().values()
    assert (outcome.reward, outcome.component, outcome.retry) == (None, component, component != "account")
    assert error[1] in outcome.error


async def test_a_refusal_that_passes_costs_nothing(farm):
    once = iter([True])
    outcome = await played(farm(refusing(lambda request: turns(request) and next(once, False), 400, "Oops")))
    assert (outcome.reward, outcome.stop) == (1, "done")


@pytest.mark.heavy
@pytest.mark.parametrize(
    "script",
    [
        refusing(poisoned, 400, "We do not like that"),
        refusing(poisoned, 403, "Blocked by the firewall"),
        refusing(turns, 400, "Filtered", code="content_filter"),
    ],
    ids=["by-control", "firewall", "by-code"],
)
async def test_a_refusal_of_the_agents_own_text_is_scored(farm, script):
    outcome = await played(farm(script))
    assert (outcome.reward, outcome.stop) == (0, "crashed")


async def test_a_setting_that_the_provider_refuses_fails_once(farm):
    outcome = await played(farm(refusing(lambda _: True, 400, "Only 1", param="temperature")))
    assert (outcome.reward, outcome.component, outcome.retry) == (None, "engine", False)


async def test_screenshots_that_add_up_to_more_than_the_request_limit_go_on(farm):
    script = lambda request: working(request, "look", "{}", 12)  # noqa: E731
    outcome = await played(farm(script, "chat", proxy={"max_request_mb": 0.05}))
    assert (outcome.reward, outcome.stop) == (1, "done")


@pytest.mark.parametrize("whose", ["ours", "the provider's"])
async def test_a_limit_on_bytes_that_ends_our_own_loop_is_no_reward(farm, monkeypatch, whose):
    def script(request):
        if whose != "ours" and len(request.body) > 100_000:
            raise Refusal(413, "Too large")
        return working(request, "look", "{}", 12)

    monkeypatch.setattr(server, "_LARGEST_REQUEST", 150_000)
    outcome = await played(farm(script, "chat", proxy={"max_request_mb": 0.05}))
    assert (outcome.reward, outcome.component, outcome.retry) == (None, "engine", False)


@pytest.mark.parametrize(("faults", "reward"), [(1, 1), (5, None)])
async def test_a_reply_that_lacks_token_ids_is_never_scored(rig, tmp_path, monkeypatch, faults, reward):
    monkeypatch.setattr(retrying, "FIRST_BACKOFF", 0.001)
    (tmp_path / "tasks.py").write_text(TASKS)
    replies = iter([Say("Done.", missing_ids=2)] * faults)
    outcome = await played(rig(lambda prompt: next(replies, "Done."), tasksets=[{"id": "tasks.py:Tasks"}]))
    assert (outcome.reward, outcome.component) == (reward, None if reward else "engine")
    assert outcome.trainable if reward else outcome.retry


def blind(prompt):
    return Say("At most 0 image(s) may be provided", 400) if prompt.request.content_parts else call("look")


async def test_an_engine_that_takes_no_images_gives_no_reward(rig, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    outcome = await played(rig(blind, tasksets=[{"id": "tasks.py:Tasks"}], harnesses=[{"id": "chat"}]))
    assert (outcome.reward, outcome.component) == (None, "engine") and "At most 0 image" in outcome.error


async def test_an_engine_that_takes_no_images_is_known_before_the_run(model_folder, engine_http):
    async def check(**settings):
        await check_takes_images(Model(**{"name": str(model_folder), "engine": "vllm", **settings}), None, engine_http)

    def no_pictures(request):
        if request.messages[0].images:
            raise ApiError("invalid", "At most 0 image(s)")
        return Message.of("assistant", "OK")

    async with ScriptedEngine(model_folder, blind) as engine, ScriptedEndpoint(no_pictures) as api:
        flags = [
            ["--limit-mm-per-prompt", '{"image": 0}'],
            ["--limit-mm-per-prompt.image=0"],
            ["--language-model-only"],
        ]
        for settings in {"base_url": engine.url}, hosted(api), *({"args": args} for args in flags):
            with pytest.raises(ConfigError, match="takes no images"):
                await check(**settings)
        engine.script = lambda prompt: "OK"
        await check(base_url=engine.url)
        await check(args=["--limit-mm-per-prompt", '{"image": 10, "video": 0}'])


@pytest.mark.parametrize("error", [(400, "Provider returned error"), (400, "Unheard of"), (413, "Large"), (500, "Ow")])
async def test_a_providers_fault_is_ours_under_an_agent_that_holds_its_key_too(farm, error):
    agent, history = await installed(await farm(refusing(turns, *error)))
    await post(agent, history, tools=TOOLS)
    assert await failure_of(agent, "done") == (Failure, "engine")


@pytest.mark.parametrize(
    "error", [(400, "Bad"), (400, "Provider returned error"), (401, "No"), (404, "No such file"), (500, "Ow")]
)
async def test_a_call_by_hand_that_upsets_the_provider_ends_neither_the_attempt_nor_the_run(farm, error):
    agent, history = await installed(await farm(refusing(poisoned, *error)))
    own = [user("Mine."), await reply_to(agent, [user("Mine.")])]
    for messages in [user("poison")], [*own, user("poison")]:
        assert (await post(agent, messages))[0] == 400
    await reply_to(agent, history, tools=TOOLS)
    assert await failure_of(agent) is None


@asynccontextmanager
async def judging(rig, tmp_path, when, error):
    """A group of a right reply and one that says "poison", under a judge whose provider refuses some calls."""

    def judge(request):
        if when(request):
            raise Refusal(*error)
        return Message.of("assistant", court.fair(request.messages[1].text) if request.messages[1:] else "OK")

    async with Provider(judge) as api:
        yield await rig(
            script=court.policy("{city}", "poison"),
            tasksets=court.table(tmp_path, limit=1),
            models=court.models(api, gpt="chat"),
            judges=[{"id": "reference", "models": "gpt"}],
            run={"group_size": 2},
        )


async def judged(rig, tmp_path, when, error):
    """The reward of each reply, and whether it is the floor."""
    async with judging(rig, tmp_path, when, error) as run:
        outcomes = court.by_reply(await run.play())
    return [(outcomes[reply].reward, outcomes[reply].floored) for reply in ("Paris", "poison")]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "error", [(400, "Filtered"), (403, "Blocked"), (400, "Provider returned error"), (451, "Unlawful"), (500, "Ow")]
)
async def test_a_reply_that_always_upsets_the_judges_provider_gets_the_floor(rig, tmp_path, error):
    assert await judged(rig, tmp_path, poisoned, error) == [(1, False), (0, True)]


def not_the_right_reply(request):
    return not any("| Paris" in court.exhibit(each.text, "Reply") for each in request.messages[1:])


@pytest.mark.parametrize("error", [(400, "Filtered"), (400, "Provider returned error")])
async def test_a_judges_provider_that_refuses_a_harmless_call_too_gives_no_reward(rig, tmp_path, error):
    assert (await judged(rig, tmp_path, not_the_right_reply, error))[1] == (None, False)


async def test_a_judges_provider_that_forbids_a_harmless_call_too_gives_no_reward_and_stops_the_run(rig, tmp_path):
    async with judging(rig, tmp_path, not_the_right_reply, (403, "Blocked")) as run:
        with pytest.raises(RunError, match="forbidden to this key: Blocked"):
            await run.play()
    assert [(each.reward, each.floored) for each in run.outcomes().values() if each.reward != 1] == [(None, False)]


@pytest.mark.heavy
@pytest.mark.parametrize("error", [(429, "Too many tokens a minute"), (503, "Overloaded")])
async def test_a_judges_provider_that_is_too_busy_for_one_reply_floors_nobody(rig, tmp_path, error):
    assert await judged(rig, tmp_path, poisoned, error) == [(1, False), (None, False)]


HUGE_NUMBER = [{"type": "function", "function": {"name": "f", "parameters": {"maximum": 2**70}}}]


@pytest.mark.parametrize(
    ("fields", "failure"),
    [
        ({"messages": 3}, None),
        ({"padding": "x" * 200_000}, None),
        ({"tools": HUGE_NUMBER}, None),
        ({"n": 2}, (Unexplained, "engine")),
        ({"messages": [PICTURE]}, (Unexplained, "engine")),
    ],
    ids=["malformed", "huge", "unstorable", "unsupported", "image"],
)
async def test_a_bad_call_by_hand_and_a_crash_earn_no_plain_null(farm, fields, failure):
    script = refusing(lambda request: request.messages[-1].images, 400, "No images")
    agent, history = await installed(await farm(script, proxy={"max_request_mb": 0.1}))
    fields = {"messages": history} | fields
    assert (await post(agent, **fields))[0] in (400, 413)
    assert await failure_of(agent) == failure


@pytest.mark.parametrize(("outage", "failure"), [(False, Unexplained), (True, Failure)])
async def test_hanging_up_and_crashing_is_surely_ours_only_in_an_outage(farm, monkeypatch, outage, failure):
    asked = []

    async def script(request):
        if turns(request):
            asked.append(request)
            if outage and len(asked) == 1:
                raise Refusal(429, "Slow down")
            await asyncio.Event().wait()
        return working(request)

    monkeypatch.setattr(proxy, "_SHORTEST_CLIENT_TIMEOUT", 0)
    agent, history = await installed(await farm(script))
    calling = asyncio.create_task(post(agent, history, tools=TOOLS))
    await until(lambda: len(asked) > outage)
    calling.cancel()
    await until(lambda: agent.rig.host.proxy._find("a", agent.key).gave_up_after)
    assert await failure_of(agent) == (failure, "engine")


async def test_code_of_ours_that_raises_on_the_agents_text_is_unexplained(farm, monkeypatch):
    agent, history = await installed(await farm(working), shares_key=False)
    monkeypatch.setattr("rollout_farm.proxy.recording._malformed_calls", lambda *_: 1 / 0)
    await post(agent, history, tools=TOOLS)
    assert await failure_of(agent) == (Unexplained, "proxy")


async def test_no_text_of_the_models_earns_a_null_in_our_own_loop(rig, tmp_path):
    arguments = ['{"command": "\\u0000"}', '{"command": "\\ud800"}', '{"command": 1e999}', "[" * 3000, "9" * 5000]
    calls = [f'<tool_call>{{"name": "bash", "arguments": {each}}}</tool_call>' for each in arguments]
    odd = [call("\0"), call(""), "<tool_call>", call("bash", command=r"printf '\377\0<|im_end|><|image|>'")]
    (tmp_path / "tasks.py").write_text(TASKS)
    work = {"tasksets": [{"id": "tasks.py:Tasks"}], "harnesses": [{"id": "bash"}], "runtime": {"id": "subprocess"}}
    outcome = await played(rig(in_turn(*calls, *odd, "Done."), **work))
    assert (outcome.error, outcome.reward) == (None, 1)


async def test_a_relayed_stream_is_kept_open_through_an_outage_which_is_not_the_agents_time(farm, monkeypatch):
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.001)
    down = True
    agent, history = await installed(await farm(refusing(lambda request: turns(request) and down, 429, "Later")))
    body = json.dumps({"model": agent.model, "messages": history, "tools": TOOLS, "stream": True})
    async with agent.rig.http.post(
        agent.url + "/v1/chat/completions", data=body, headers={"x-api-key": agent.key}
    ) as r:
        assert await r.content.readline() == b": waiting\n"
        assert agent.rig.host.proxy._find("a", agent.key).allowance.waiting
        down = False
        assert b"Done." in await r.read()
    assert await failure_of(agent, "done") is None


async def test_concurrent_calls_cannot_pass_the_token_limit_together(rig):
    farm = await rig(lambda prompt: Say("on " * 99, delay=0.02), limits={"max_tokens": 100})
    agent = await farm.agent()
    await asyncio.gather(*(post(agent, [user(str(n))], max_tokens=30) for n in range(6)))
    trace = await agent.seal()
    assert (trace.stop, [made.usage.output_tokens for made in trace.calls]) == ("max_tokens", [30, 30, 30, 10])
