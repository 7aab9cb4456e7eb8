"""Trouble that no reward shows: the command counts it, keeps its logs, and stops for a bug."""

import itertools
import re
import sys

import pytest

from rollout_farm.cli.status import print_status
from rollout_farm.cli.summary import print_summary
from rollout_farm.farm.run_state import RunState
from rollout_farm.store.commits import Journal
from rollout_farm.store.status import read_status

SHOP = """
class Shop(Addition):
    @rf.tool
    def buy(self, item: str) -> str:
        print("buying with", os.environ["SHOP_TOKEN"])
        return prise(item)
"""
SHOPPER = """
def answer(prompt):
    print("the engine was asked", flush=True)
    return "0" if "prise" in prompt.text else '<tool_call>{"name": "buy", "arguments": {"item": "pear"}}</tool_call>'
"""
AGENT = """
import json, os, sys, urllib.request
body = {"model": os.environ["ROLLOUT_FARM_MODEL"], "messages": [{"role": "user", "content": sys.stdin.read()}]}
url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", os.environ["OPENAI_API_KEY"]
urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), {"authorization": f"Bearer {key}"}))
import its_helper
"""


def log(project, name):
    return "".join(file.read_text() for file in sorted(project.output.glob(f"logs/*-{name}*.log")))


@pytest.mark.heavy
def test_a_tool_with_a_typo_stops_the_run_before_it_shards_and_the_logs_are_kept(project, capsys):
    with (project.folder / "tasks.py").open("a") as tasks:
        tasks.write(SHOP)
    (project.folder / "script.py").write_text(SHOPPER)
    project.config["tasksets"] = [{"id": "tasks.py:Shop"}]
    said = project.run("generate", status=1, SHOP_TOKEN="a-secret-of-the-shop")
    assert re.search(r"error: Shop under chat: the tool 'buy' has never returned, and has raised in 32 rollouts", said)
    assert not (project.output / "samples").exists() and project.summary["mishaps"]["tool_exception"] == 32

    print_status(read_status(project.opened().folder), "out")
    for text in (said, capsys.readouterr().out):
        assert re.search(r"32 tool exceptions:\n  32 in Shop: tool Shop.buy: NameError at tasks.py:\d+\n", text)
        assert "return prise(item)" in text
    assert "Traceback" in log(project, "driver") and "never returned" in log(project, "driver")
    assert "buying with [key]" in log(project, "workers") and "a-secret" not in log(project, "")
    assert "the engine was asked" in log(project, "replica-policy")


@pytest.mark.heavy
def test_an_agent_that_always_crashes_stops_a_small_run_and_its_zeros_are_never_sharded(project):
    (agent := project.folder / "agent/main.py").parent.mkdir()
    agent.write_text(AGENT)
    project.config["harnesses"] = [{"id": "command", "command": [sys.executable, str(agent)]}]
    project.config["tasksets"][0]["count"] = 2
    project.config |= {"runtime": {"id": "subprocess"}, "shards": {"groups_per_step": 1}}
    project.config["run"]["group_size"] = 2
    said = project.run("generate", status=1)
    assert "4 crashes:" in said and re.search(
        r"looks like a bug: command: ModuleNotFoundError.*\n.*status 1.*\n +Traceback", said
    )
    assert not (project.output / "samples").exists()

    agent.with_name("its_helper.py").touch()
    project.run("generate")
    assert project.summary["stops"] == {"done": 4} and project.summary["mishaps"]["crash"] == 0
    assert project.opened().samples(columns=["stop"])["stop"].to_pylist() == ["done"] * 4
    project.run("audit")


async def test_replies_that_max_tokens_cut_are_in_the_closing_table_and_truncated_in_spending(rig, capsys):
    numbers = itertools.count()
    run = await rig(
        script=lambda prompt: "la " * 50 if next(numbers) < 19 else "4",
        tasksets=[{"id": "arithmetic", "count": 6}],
        sampling={"max_tokens": 8},
        run={"group_size": 4},
    )
    await run.play()
    (run_state := RunState(run.config, "generate")).replay(run.output, Journal(run.output))
    print_summary(summary := run_state.summary(), "out")
    heading, row, *rest = capsys.readouterr().out.splitlines()
    assert heading.endswith("cut-off replies") and row.endswith(" 19") and "19 cut-off replies:" in rest
    assert {row["fate"]: row["rollouts"] for row in summary["spending"]} == {"trained": 5, "truncated": 19}
    assert sum(run.run.samples()["truncated"].to_pylist()) == 19
