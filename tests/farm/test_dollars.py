"""Prices and `budget.dollars`, against a provider whose every reply states the same usage."""

import pytest
from msgspec.structs import replace

from rollout_farm import open_run
from rollout_farm.cli.status import print_status
from rollout_farm.config.budget import Budget
from rollout_farm.config.config import Config
from rollout_farm.config.prices import Price, PriceList
from rollout_farm.config.source import Source
from rollout_farm.dialects.base import Reply
from rollout_farm.errors import ConfigError
from rollout_farm.farm.launch import launch
from rollout_farm.farm.report.dollars import describe_dollars, in_dollars
from rollout_farm.farm.scheduler.budget import BudgetMeter
from rollout_farm.farm.stored.rescore import rescore
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.status import read_status
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.calls import Usage
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Identity, Outcome, Receipt

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]

# A call of "big" is 1,000 plain tokens at $3, 8,000 cached at $0.30, 1,000 written at $3.75 and 200 out at $15:
# 0.003 + 0.0024 + 0.00375 + 0.003 = $0.01215. One of "small" is 10,000 at $0.10 and 200 at $0.50: $0.0011.
USAGE = Usage(10_000, 200, cached_tokens=8_000, cache_write_tokens=1_000)
BIG = {"input": 3, "cached_input": 0.3, "cache_write": 3.75, "output": 15}
SMALL = {"input": 0.1, "output": 0.5}
JUDGE = {"id": "rubric", "questions": ["Is it polite?"], "models": "judge"}


@pytest.fixture
async def priced(served):
    """Four rollouts of "big", each judged once by "small"."""
    async with ScriptedEndpoint(lambda _: Reply(Message.of("assistant", "Verdict: yes"), "stop", USAGE)) as endpoint:
        provider = {"engine": "endpoint", "base_url": endpoint.url, "dialect": "messages"}
        served.config = {
            "model": provider | {"name": "big"},
            "models": {"judge": provider | {"name": "small", "dialect": "responses"}},
            "tasksets": [{"id": "arithmetic", "limit": 4}],
            "judges": [JUDGE],
            "prices": {"big": BIG, "small": SMALL},
            "runtime": {"id": "subprocess"},
            "run": {"output": "run"},
        }
        served.endpoint = endpoint
        served.run = lambda **more: launch(Source(served.config | more, served.folder), "eval", served)
        yield served


async def test_each_model_is_charged_at_its_own_prices_which_may_change(priced, capsys):
    summary = await priced.run()
    assert summary["spent"] == {"calls": 8, "tokens": 81_600, "dollars": 0.053}
    assert [(row["model"], row["cached_tokens"], row["dollars"]) for row in summary["spent_on"]] == [
        ("big", 32_000, 0.0486),
        ("small", 32_000, 0.0044),
    ]
    run = open_run(priced.output)
    assert audit(run).problems == []
    assert set(run.traces(["model"])["model"].to_pylist()) == {"policy", "models.judge"}
    status = read_status(run.folder)
    for state in ({}, {"state": "running", "summary": None}):
        print_status(status | state, "run")
        assert capsys.readouterr().out.count("spent $0.053 (big $0.049, small $0.0044)\n") == 1

    again = await priced.run(prices={"big": {"input": 1, "output": 0}})
    assert (again["spent"]["dollars"], len(priced.endpoint.requests)) == (0.04, 8)
    assert describe_dollars(again) == "$0.040; there is no price for small"
    assert (await priced.run(prices={}))["spent"] == {"calls": 8, "tokens": 81_600}


async def test_another_agents_model_is_charged(priced):
    program = {"id": "best-of-n", "n": 2, "solver": {"model": "judge", "trainable": False}}
    assert (await priced.run(program=program, judges=[]))["spent"]["dollars"] == 0.0088


async def test_a_budget_stops_the_run_and_a_larger_one_goes_on(priced):
    summary = await priced.run(budget={"dollars": 0.0265})  # Just two rollouts, at $0.01325 each.
    assert (summary["budget_spent"], summary["scored"], summary["spent"]["dollars"]) == (True, 2, 0.0265)
    summary = await priced.run(budget={"dollars": 1})
    assert (summary["state"], summary["spent"]["dollars"], len(priced.endpoint.requests)) == ("finished", 0.053, 8)


async def test_a_rescore_pays_only_for_its_judges_and_keeps_to_its_budget(priced):
    await priced.run(judges=[])
    overrides = ['judges=[{id="rubric", questions=["Is it polite?"], models="judge"}]']
    old, new = open_run(priced.output), RunFolder(priced.folder / "new")
    summary = await rescore(old, new, None, [*overrides, "budget.dollars=0.002"], priced)
    assert (summary["state"], summary["spent"]["dollars"]) == ("stopped", 0.0022)
    assert (await rescore(old, new, None, overrides, priced))["spent"]["dollars"] == 0.0044


@pytest.mark.parametrize(("prices", "missing"), [({}, "big"), ({"big": BIG}, "small"), ({"small": SMALL}, "big")])
async def test_a_budget_in_dollars_needs_every_price(priced, prices, missing):
    with pytest.raises(ConfigError, match=rf"the model '{missing}' has no price; add \[prices.\"{missing}\"\]"):
        await priced.run(prices=prices, budget={"dollars": 1})
    assert not priced.endpoint.requests and not priced.output.exists()


def test_a_folder_has_its_price_however_its_path_is_spelt(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/config.json").write_text("{}")
    values = {"model": {"name": "weights/"}, "prices": {"./weights": SMALL}, "budget": {"dollars": 1}}
    config = Config.load(Source(values | {"run": {"output": "run"}}, tmp_path))
    assert config.price_list == PriceList({"policy": "weights"}, {"weights": Price(**SMALL)})


def attempt(id, status="scored", **fields):
    receipt = Receipt("", 1, 10_000, 200, 0, (), (), None, None, None, model="policy", paid=USAGE)
    return Outcome(Identity(id, "r", 1, "g", "t", "", "sums", "chat"), status, receipt=replace(receipt, **fields))


def meter_of(dollars, price=BIG):
    return BudgetMeter(Budget(dollars=dollars), PriceList({"policy": "big"}, {"big": Price(**price)}))


def test_failed_and_lost_attempts_are_charged_once():
    meter = meter_of(0.1)
    meter.pay(attempt("failed", "failed"))
    meter.pay_interrupted(attempt("held"))
    meter.pay(attempt("held"))
    assert meter.spent.dollars == 0.0243
    assert (meter.room(0), meter.room(2, [attempt("unpaid")])) == (7, 4)  # $0.0757 is left, or 6.2 rollouts.


def test_a_free_model_is_never_held_back():
    assert meter_of(1, {"input": 0, "output": 0}).room(500) is None


def test_calls_with_no_price_are_named():
    meter = meter_of(1)
    meter.pay(attempt("format 1", model=None, paid=None))
    assert meter.room(0) == 1
    assert describe_dollars(meter.as_dict()) == "$0.00; there is no price for calls that an earlier release stored"
    meter.pay(attempt("an environment's own", model="gpt-4.1"))
    with pytest.raises(ConfigError, match=r"'gpt-4\.1' has no price"):
        meter.room(0)


def test_small_sums_keep_two_digits():
    assert list(map(in_dollars, (0, 0.00004321, 0.099, 0.1, 1234.567))) == [
        *("$0.00", "$0.000043", "$0.099", "$0.10", "$1,234.57")
    ]


async def test_the_runs_of_a_forge_step_share_a_budget_in_dollars(forge):
    """A reply is "4" and the token that ends it, at $1 each."""
    sections = {"tasksets": [{"id": "arithmetic", "limit": 3}], "run": {"group_size": 2}}
    sections["prices"] = {forge.model["name"]: {"input": 0, "output": 1e6}}
    report = await forge("calibrate", {"min_pass_rate": 0}, lambda _: "4", budget={"dollars": 0.5}, **sections)
    assert (report["state"], report["spent"]["calls"], report["spent"]["dollars"]) == ("stopped", 1, 2)
    report = await forge("calibrate", {"min_pass_rate": 0}, budget={"dollars": 100}, **sections)
    assert (report["state"], report["spent"]["dollars"]) == ("finished", 12)


async def test_a_price_may_change_while_a_training_run_is_down(served):
    served.config |= {"serve": {"steps": 1}, "shards": {"groups_per_step": 1}}
    served.config["tasksets"] = [{"id": "arithmetic", "limit": 1}]
    spent = []
    for price in (1e6, 3e6):
        served.config["prices"] = {served.config["model"]["name"]: {"input": price, "output": price}}
        spent.append((await launch(Source(served.config, served.folder), "serve", served))["spent"])
    assert [each["dollars"] / each["tokens"] for each in spent] == [1, 3]
    assert spent[0]["calls"] == spent[1]["calls"] == len(served.engine.requests)
