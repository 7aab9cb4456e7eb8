"""`rollout-farm proxy`, with an agent of the test's own."""

import re

import openai
import psutil
import pytest

from rollout_farm.store.audit import audit

pytestmark = pytest.mark.heavy
KEY = "a-key-of-my-own"


def ask(url, name, key=KEY, **options):
    with openai.OpenAI(base_url=f"{url}/r/{name}/v1", api_key=key, max_retries=0) as client:
        messages = [{"role": "user", "content": "What is 2 + 2?"}]
        return client.chat.completions.create(model="any", messages=messages, seed=2, **options).choices[0].message


def test_it_records_each_name_without_ray_and_commits_when_idle_or_terminated(project):
    project.config = {"model": project.config["model"], "run": {"output": "out"}}
    assert "ROLLOUT_FARM_PROXY_KEY" in project.run("proxy", "--port", "0", status=2, ROLLOUT_FARM_PROXY_KEY="")

    for name, seal_after in (("idle", 0.5), ("terminated", 600)):
        proxy = project.start("proxy", "--port", "0", f"proxy.seal_after={seal_after}", ROLLOUT_FARM_PROXY_KEY=KEY)
        url = project.until(lambda proxy=proxy: re.search(r"http://127.0.0.1:\d+", proxy.said()), proxy)[0]
        assert ask(url, name, temperature=0.3).content == "4"
        with pytest.raises(openai.AuthenticationError):
            ask(url, "stranger", key="wrong")
        assert not any("ray" in child.name() for child in psutil.Process(proxy.pid).children(recursive=True))
        project.until(lambda: len(project.committed()) == 1, proxy)
        proxy.terminate()
        project.finish(proxy)

    run = project.opened()
    rows = run.traces(["task_id", "status", "reward", "last_reply"]).to_pylist()
    assert [list(row.values()) for row in rows] == [[name, "unscored", None, "4"] for name in ("idle", "terminated")]
    assert [trace.calls[0].sampling.temperature for _, trace in run.rollouts()] == [0.3, 0.3]
    assert audit(run).problems == []
    assert not any(KEY.encode() in file.read_bytes() for file in project.output.rglob("*") if file.is_file())


def test_the_turns_of_a_killed_proxy_are_committed_by_the_next(project):
    project.config = {"model": project.config["model"], "run": {"output": "out"}}
    proxy = project.start("proxy", "--port", "0", ROLLOUT_FARM_PROXY_KEY=KEY)
    ask(project.until(lambda: re.search(r"http://127.0.0.1:\d+", proxy.said()), proxy)[0], "killed")
    proxy.kill()
    proxy.wait()

    proxy = project.start("proxy", "--port", "0", ROLLOUT_FARM_PROXY_KEY=KEY)
    project.until(project.committed, proxy)
    proxy.terminate()
    project.finish(proxy)
    run = project.opened()
    assert run.traces(["task_id", "last_reply"]).to_pylist() == [{"task_id": "killed", "last_reply": "4"}]
    assert audit(run).problems == [] and run.folder.list("turns") == []
