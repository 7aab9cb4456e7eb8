"""Traces that a real proxy records. The browser has a thread of its own, as the proxy needs the test's event loop."""

import asyncio
import re
from functools import partial

import pytest
from playwright.sync_api import expect

from rollout_farm.farm import proxy_host
from tests.fixtures.agents import in_turn, tool_call
from tests.fixtures.browser import launched
from tests.harnesses.agents.chores import chore, only, play
from tests.harnesses.agents.test_branching import DOCKER, WINDOW, filling
from tests.view.browsing import opened, visit

pytestmark = pytest.mark.heavy


async def browse(chromium, run, read):
    """`read` gets the page, and a function that runs a coroutine in the test's loop."""
    loop = asyncio.get_running_loop()

    def in_thread():
        with launched(chromium) as browser, opened(browser, run.run) as page:
            read(page, lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result())

    await asyncio.to_thread(in_thread)


async def test_a_rollout_is_watched_while_it_runs_and_then_has_its_score(rig, chromium, monkeypatch):
    monkeypatch.setattr(proxy_host, "hosted_proxy", partial(proxy_host.hosted_proxy, logs_turns=True))
    monkeypatch.setattr("rollout_farm.store.status._watch_lease", lambda *_: ({"holder": "driver"}, True))
    script = in_turn(*(f"Reply {turn}." + "\nAnd so on." * 40 for turn in (1, 2)))
    run = await rig(script=script, tasksets=[{"id": "arithmetic", "limit": 1}])
    agent, messages = await run.agent(), []

    async def ask():
        messages.append({"role": "user", "content": "Go on."})
        body, headers = {"model": agent.model, "messages": messages}, {"authorization": f"Bearer {agent.key}"}
        async with run.http.post(f"{agent.url}/v1/chat/completions", json=body, headers=headers) as response:
            messages.append((await response.json())["choices"][0]["message"])
        await run.host.proxy.turns.flush()

    def read(page, do):
        visit(page, f"trace?id={agent.identity.trace_id}", "article")
        expect(page.locator(".title .chip")).to_have_text("running")
        expect(page.locator("article")).to_have_count(2)
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        do(ask())
        expect(page.locator("article").last).to_contain_text("Reply 2.")
        expect(page.locator("article p").last).to_be_in_viewport()
        do(agent.seal(0.5))
        expect(page.locator("aside h2 .reward")).to_have_text("0.50")
        expect(page.locator(".title .chip")).to_have_count(0)
        expect(page.get_by_role("link", name="Tokens")).to_be_visible()

    await ask()
    await browse(chromium, run, read)


@only("claude-code")
async def test_claude_code_with_a_subagent_and_a_compaction(agent, rig, base_image, chromium):
    errand = "Errand: write the file."
    helper = in_turn(agent.shell("echo helper >>log"), "It is written.")
    main = in_turn(
        tool_call("Agent", description="Write the log", prompt=errand, subagent_type="general-purpose"),
        filling(0.62, agent.shell("echo broken; exit 3")),
        filling(0.82, agent.shell("echo main >>log")),
        "<summary>Do the chore. Two lines are written.</summary>",
        *agent.ending,
    )
    run = await rig(
        script=lambda prompt: (main if "Do the chore." in prompt.text else helper)(prompt),
        model={"context_window": WINDOW},
        sampling={"max_tokens": WINDOW // 2},
        tasksets=chore(grade='[ "$(echo $(cat log))" = "helper main" ]'),
        harnesses=[{"id": agent.id}],
        runtime=DOCKER,
    )
    outcome, _ = await play(run)

    def read(page, _):
        visit(page, f"trace?id={outcome.identity.trace_id}", ".graph")
        expect(page.locator(".lines h3")).to_have_text(
            ["main", "subagent: Write the log", "compaction", "after compaction"]
        )
        expect(page.locator("article").last).to_contain_text("All done.")
        expect(page.locator(".parts tr")).to_have_text(re.compile(r"passed1. 1= 1"))
        page.locator(".cause a").click()
        expect(page.locator("article[aria-current]")).to_contain_text("Two lines are written.")

        expect(page.locator(".lines [data-failed] span")).to_have_text("Bash echo broken; exit 3")
        page.keyboard.press("f")
        expect(page.locator("article[data-failed] .chip")).to_have_text("exit 3")
        page.locator(".call").get_by_role("link", name="subagent: Write the log").click()
        expect(page.locator("article").last).to_contain_text("It is written.")
        page.locator("article").last.locator(".link").click()
        expect(page.locator("article").last).to_have_attribute("aria-current", "true")
        page.keyboard.press("t")
        expect(page.locator("article[aria-current] pre")).to_contain_text("It is written.")

    await browse(chromium, run, read)
