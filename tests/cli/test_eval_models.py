import asyncio
import json
import re
import shutil

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.dialects.base import Reply
from rollout_farm.errors import ApiError, ConfigError
from rollout_farm.farm import launch
from rollout_farm.farm.model_list import evaluate_each, sources_for
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import write_manifest
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.messages import Message
from tests.cli.project import TASKS

pytestmark = pytest.mark.heavy

CONFIG = {"tasksets": [{"id": "tasks.py:Addition"}], "run": {"output": "out"}, "runtime": {"id": "subprocess"}}


@pytest.fixture
async def provider(tmp_path):
    """The model "NAME-N" gets the first N sums right. One that is `down` is refused."""

    def answer(request):
        if request.model in endpoint.down:
            raise ApiError("unauthorized", "this key may not use it")
        n = int(re.search(r"What is (\d+)", request.messages[-1].text)[1])
        right = n < int(request.model.rpartition("-")[2])
        return Reply(Message.of("assistant", str(2 * n) if right else "no"), "stop", Usage(1000, 100))

    (tmp_path / "tasks.py").write_text(TASKS)
    async with ScriptedEndpoint(answer) as endpoint:
        endpoint.down, endpoint.section = set(), {"engine": "endpoint", "base_url": endpoint.url}
        yield endpoint


async def test_each_model_gets_a_run_and_the_command_goes_on_where_it_failed(project, provider):
    project.config = CONFIG | {
        "model": provider.section,
        "models": {"other": provider.section | {"name": "theirs-8", "dialect": "messages"}},
        "prices": {"lab/ours-2": {"input": 1, "output": 10}, "theirs-8": {"input": 10, "output": 50}},
    }
    provider.down = {"late-0"}
    said = await asyncio.to_thread(project.run, "eval-models", "lab/ours-2", "late-0", "other", status=1)
    assert re.search(r"lab--ours-2 +8 of 8 +0.250 .* baseline +0 of 8 +\$0.016\n", said), said
    assert re.search(r"other +8 of 8 +1.000 +\+0.750 \(\+0.363 to \+1.137\) +6 +0 +better +0 of 8 +\$0.12\n", said)
    assert "\n  late-0: " in said and "the key was refused" in said

    provider.down, provider.requests[:] = set(), []
    said = await asyncio.to_thread(
        project.run, "eval-models", "other", "lab/ours-2", "late-0", "run.attempts=2", "--json"
    )
    found = json.loads(said.splitlines()[-1])
    assert [(row["run"], row["change"]) for row in found["results"]] == [
        *(("other", None), ("lab--ours-2", -0.75), ("late-0", -1))
    ]
    assert [request.model for request in provider.requests] == ["late-0"] * 8


async def test_a_spent_budget_ends_one_run_a_signal_ends_all_and_fresh_begins_again(served, provider, monkeypatch):
    (served.folder / "tasks.py").write_text(TASKS)

    def evaluate(fresh=False, **more):
        source = Source(CONFIG | {"model": provider.section} | more, served.folder)
        return evaluate_each(sources_for(source, ["a-1", "b-2"]), served, fresh, keep_scores=False)

    outputs, problems = await evaluate(budget={"calls": 3})
    assert (len(outputs), problems, len(provider.requests)) == (
        2,
        dict.fromkeys(("a-1", "b-2"), "its [budget] is spent"),
        6,
    )
    assert (await evaluate(), len(provider.requests)) == ((outputs, {}), 16)

    real = launch.on_signals
    monkeypatch.setattr(launch, "on_signals", lambda stop: (stop(), real(stop))[1])
    assert (await evaluate(fresh=True))[1] == {"a-1": "it was stopped before the end", "b-2": "it was not reached"}
    assert len(list((served.folder / "out").iterdir())) == 3


def test_checkpoints_are_found_from_the_shells_folder(tmp_path, model_folder, monkeypatch):
    for step in (10, 20):
        shutil.copytree(model_folder, tmp_path / f"ckpt/step={step}")
    monkeypatch.chdir(tmp_path / "ckpt")
    source = Source({"tasksets": [{"id": "arithmetic"}], "run": {"output": "out"}}, tmp_path)
    configs = map(Config.load, sources_for(source, ["step=10/", "../ckpt/step=20"]).values())
    assert [(each.model.name, each.run.output) for each in configs] == [
        (f"{tmp_path}/ckpt/step={step}", f"{tmp_path}/out/ckpt--step={step}") for step in (10, 20)
    ]


@pytest.mark.parametrize(
    ("models", "sections", "why"),
    [
        (["a/b", "a:b"], {}, "would share the run 'a--b'"),
        (["a"], {"judges": [{"id": "rubric", "questions": ["Good?"]}]}, "each model would judge itself"),
        (["a"], {"harnesses": [{"id": "noop"}]}, r"nothing in this config calls \[model\]"),
        (["a", "b"], {"budget": {"dollars": 1}, "prices": {"a": {"input": 1, "output": 1}}}, "'b' has no price"),
        (["a"], {"run": {"output": "."}}, "is a run, and cannot also hold one for each model"),
        (["a"], {"model": 3}, "model"),
    ],
)
def test_a_list_that_cannot_work_is_refused_before_any_model_runs(tmp_path, models, sections, why):
    write_manifest(RunFolder(tmp_path), {})
    with pytest.raises(ConfigError, match=why):
        sources_for(Source({"tasksets": [{"id": "arithmetic"}], "run": {"output": "out"}} | sections, tmp_path), models)
