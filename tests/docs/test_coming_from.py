"""What docs/from-verifiers.md and docs/from-verl.md say of keys and code, against both sides' own."""

import json
import re
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import rollout_farm as rf
from rollout_farm.config.config import Config
from tests.docs.page import DOCS, save
from tests.needs import TOOLS, need
from tests.test_surface import config_keys

SCORES = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": (data_source, solution_str, extra_info["split"]) == ("sums", ground_truth, "train")}
"""
UNKNOWN_TO_VERIFIERS = """
import json, sys
from verifiers.v1.configs.cli.eval import EvalConfig
for key in json.loads(sys.argv[1]):
    value = EvalConfig()
    try:
        for name in key.split("."):
            value = getattr(value, name)
    except AttributeError:
        print(key)
"""


def keys(page, column):
    """What stands in backticks in a column of the page's table of keys, without any value."""
    table = (DOCS / page).read_text().partition("## Keys")[2].partition("\n## ")[0]
    cells = [line.split("|")[1 + column] for line in table.splitlines() if line.startswith("| `")]
    return re.findall(r"`([\w.]+)[^`]*`", "".join(cells))


@pytest.mark.parametrize("page", ["from-verifiers.md", "from-verl.md"])
def test_our_keys_exist(page):
    ours = {f"key {key}" for key in keys(page, 1) if "." in key and key.partition(".")[0] in Config.model_fields}
    assert len(ours) > 5 and ours - set(config_keys()) == set()


def test_verls_keys_exist():
    found = list(TOOLS.glob("verl/lib/*/site-packages/verl/trainer/config/_generated_ppo_trainer.yaml"))
    need(found, "verl (run .ci/install-trainers)")
    config = yaml.safe_load(found[0].read_text())
    config["rollout"] = config["actor_rollout_ref"]["rollout"]
    theirs = [key for key in keys("from-verl.md", 0) if "." in key]
    assert len(theirs) > 10
    for key in theirs:
        table = config
        for name in key.split("."):
            assert name in table, key
            table = table[name]


@pytest.mark.heavy
def test_verifiers_keys_exist():
    python = TOOLS / "verifiers-0.4.0/bin/python"
    need(python.exists(), "verifiers 0.4.0 (run .ci/install-verifiers)")
    theirs = json.dumps([*keys("from-verifiers.md", 0), "env.agent.no_such_key"])
    unknown = subprocess.check_output([python, "-c", UNKNOWN_TO_VERIFIERS, theirs], text=True)
    assert unknown.split() == ["env.agent.no_such_key"]


@pytest.mark.parametrize(("reply", "reward"), [("4", 1), ("5", 0)])
def test_a_compute_score_gets_its_arguments_from_verls_rows(tmp_path, reply, reward):
    save((DOCS / "from-verl.md").read_text(), tmp_path)
    (tmp_path / "my_scores.py").write_text(SCORES)
    row = {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "What is 2 + 2?"}],
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"split": "train", "index": 0},
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "train.parquet")
    assert rf.try_rollout(tmp_path / "farm.toml", script=lambda _: rf.Message.of("assistant", reply)).reward == reward
