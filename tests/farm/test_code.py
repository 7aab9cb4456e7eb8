"""Which edits of a user's code the fingerprint sees, and which of them the stored traces can vouch for."""

import sys

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.farm.resume.fingerprint import code_of
from rollout_farm.farm.resume.recheck import changes_between

FILES = {
    "shop.py": '''
"""A shop."""
import rollout_farm as rf
from shop_lib import prices

TAX = 2
SPECIALS = {}

def special(function):
    SPECIALS[function.__name__] = function

@special
def monday():
    return 11

def tidy(text):
    return text.strip()

class Errand(rf.Task):
    def tip(self):
        return 33

class Base(rf.Taskset):
    def setup(self, state):
        """Fills the purse."""
        state["purse"] = 10

class Shop(Base):
    """Buying things."""

    def tasks(self):
        for n in range(3):
            yield Errand(id=str(n), prompt="Buy.", answer="1")

    @rf.tool
    def buy(self, task, item: str):
        """Buy an item."""
        return self._till(prices.of(item)) + len(task.answer) + task.tip()

    def _till(self, price):
        return price + TAX

    def _read(self, trace):
        return tidy(trace.last_reply).lower()

    @rf.reward(weight=1.0)
    def answer(self, task, trace):
        from shop_checker import same
        return same(self._read(trace), task.answer)

    @rf.reward
    def thrift(self, state):
        return state["purse"] / 100

class Unused(rf.Taskset):
    size: int = 77

if __name__ == "__main__":
    print("trying it")
''',
    "shop_checker.py": "def same(a, b):\n    return a == b\n",
    "shop_lib/__init__.py": "",
    "shop_lib/prices.py": "from .stock import PRICE\n\ndef of(item):\n    return PRICE\n",
    "shop_lib/stock.py": "PRICE = 5\n",
    "parts.py": """
import rollout_farm as rf

class Mine(rf.Harness):
    async def run(self, assignment):
        return "harness"

class Fair(rf.Judge):
    def model_names(self):
        return ()
    async def rule(self, cases, consult, seed):
        return "judge"

class Pair(rf.Program):
    async def run(self, team):
        return "program"

def rewrite(text):
    return "rewritten"

def estimate(rewards, outcomes):
    return "estimate"

def marked(task, trace):
    return "marked"
""",
    "policy.txt": "Refunds take a week.",
    "agent/main.py": "import agent_steps\nif __name__ == '__main__':\n    agent_steps.go('first')\n",
    "agent/agent_steps.py": "def go(name):\n    return 'step'\n",
}
SECTIONS = {
    "tasksets": [{"id": "shop.py:Shop"}, {"id": "table", "path": "rows.csv", "reward": "parts.py:marked"}],
    "harnesses": [
        {"id": "parts.py:Mine"},
        {"id": "command", "path": "agent", "command": 'python3 "$ROLLOUT_FARM_PATH"/main.py'},
    ],
    "judges": [{"id": "parts.py:Fair"}, {"id": "rubric", "questions": ["True?"], "source_file": "policy.txt"}],
    "program": {"id": "parts.py:Pair"},
    "rewrites": [{"on": "tool_call", "function": "parts.py:rewrite"}],
    "advantages": {"estimator": "parts.py:estimate"},
    "run": {"output": "out"},
}


def manifest(folder, old="", new=""):
    assert not old or sum(text.count(old) for text in FILES.values()) == 1
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if old else text)
    try:
        return {"code": code_of(Config.load(Source(SECTIONS, folder)), folder)}
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.startswith("shop_")]:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("TAX = 2", "# Per cent.\n\nTAX = (\n    2\n)", None),
        ('"Buy."', "'Buy.'", None),
        ("A shop.", "My shop.", None),
        ("Buying things.", "Shopping.", None),
        ("Fills the purse.", "Gives money.", None),
        ("trying it", "testing", None),
        ("77", "78", None),
        ("range(3)", "range(30)", ("taskset Shop", "shop.py", True)),
        ("return same(", "return 0.25 * same(", ("taskset Shop", "shop.py", True)),
        (".lower()", ".upper()", ("taskset Shop", "shop.py", True)),
        (
            "def tidy(text):\n    return text.strip()",
            "import re\nSPACE = re.compile(' ')\ndef tidy(text):\n    return SPACE.sub('', text)",
            ("taskset Shop", "shop.py", True),
        ),
        ("a == b", "a in b", ("taskset Shop", "shop_checker.py", True)),
        ('"marked"', "0", ("taskset table", "parts.py", True)),
        ("weight=1.0", "weight=0.5", ("taskset Shop", "shop.py", False)),
        ("/ 100", "/ 10", ("taskset Shop", "shop.py", False)),
        ("= 10\n", "= 20\n", ("taskset Shop", "shop.py", False)),
        ("TAX = 2", "TAX = 3", ("taskset Shop", "shop.py", False)),
        ("price + TAX", "price - TAX", ("taskset Shop", "shop.py", False)),
        ("Buy an item.", "Buy the cheapest item.", ("taskset Shop", "shop.py", False)),
        ("return 33", "return 34", ("taskset Shop", "shop.py", False)),
        ("return 11", "return 12", ("taskset Shop", "shop.py", False)),
        ("PRICE = 5", "PRICE = 6", ("taskset Shop", "shop_lib/stock.py", False)),
        ('"harness"', "0", ("harness Mine", "parts.py", False)),
        ('"judge"', "0", ("judge Fair", "parts.py", False)),
        ("a week", "a day", ("judge rubric", "policy.txt", False)),
        ('"program"', "0", ("program", "parts.py", False)),
        ('"rewritten"', "0", ("rewrites", "parts.py", False)),
        ('"estimate"', "0", ("advantages", "parts.py", False)),
        ("'first'", "0", ("harness command", "main.py", False)),
        ("'step'", "0", ("harness command", "agent_steps.py", False)),
    ],
)
def test_an_edit_is_put_down_to_the_part_that_uses_it_wherever_the_folder_lies(tmp_path, old, new, change):
    found = changes_between(manifest(tmp_path / "laptop"), manifest(tmp_path / "job", old, new))
    assert [(each.part, each.files, each.checkable) for each in found] == ([change] if change else [])


PACKAGE = {
    "mall/__init__.py": "import os\nos.environ.get('outer')",
    "mall/prices.py": "PRICE = 5",
    "mall/envs/__init__.py": "import os\nos.environ.get('inner')",
    "mall/envs/env.py": """
from importlib import import_module
from pathlib import Path
import rollout_farm as rf

class Mall(rf.Taskset):
    def tasks(self):
        return (Path(__file__).parent / "rows.txt").read_text()

    def setup(self, task, state):
        from ..prices import PRICE
        state["sign"] = (Path(__file__).parents[1] / "signs" / f"{task.id}.md").read_text() * PRICE
        import_module(f"mall.shops.{task.id}").unlock()
""",
    "mall/envs/rows.txt": "first row",
    "mall/signs/baker.md": "Fresh bread",
    "mall/shops/baker.py": "def unlock():\n    return 'oven'",
    "mall/README.md": "About the mall",
}


@pytest.mark.parametrize("reference", ["mall/envs/env.py:Mall", "mall.envs.env:Mall"])
@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("outer", ("mall/__init__.py", False)),
        ("inner", ("mall/envs/__init__.py", False)),
        ("5", ("mall/prices.py", False)),
        ("oven", ("mall/shops/baker.py", False)),
        ("bread", ("mall/signs/baker.md", False)),
        ("first row", ("mall/envs/rows.txt", True)),
        ("About", None),
    ],
)
def test_an_edit_of_any_file_that_a_package_uses_is_seen(tmp_path, monkeypatch, reference, text, change):
    monkeypatch.setattr(sys, "path", list(sys.path))
    manifests = []
    for folder, replacement in (tmp_path / "laptop", text), (tmp_path / "job", "7"):
        for name, content in PACKAGE.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content.replace(text, replacement))
        config = Config.load(Source({"tasksets": [{"id": reference}], "run": {"output": "out"}}, folder))
        manifests.append({"code": code_of(config, folder)})
    assert [(each.files, each.checkable) for each in changes_between(*manifests)] == ([change] if change else [])


def test_what_only_getattr_reaches_counts(tmp_path):
    source = (
        "import rollout_farm as rf\ndef do_add():\n    return {}\n"
        "class Calls(rf.Taskset):\n    def tasks(self):\n        return ()\n"
        "    def setup(self, task):\n        globals()['do_' + task.id]()\n"
    )
    manifests = []
    for value in ("1", "2"):
        (folder := tmp_path / value).mkdir()
        (folder / "calls.py").write_text(source.format(value))
        config = Config.load(Source({"tasksets": [{"id": "calls.py:Calls"}], "run": {"output": "out"}}, folder))
        manifests.append({"code": code_of(config, folder)})
    assert [each.checkable for each in changes_between(*manifests)] == [False]


def test_built_in_parts_have_no_fingerprint(tmp_path):
    sections = {"tasksets": [{"id": "arithmetic"}], "program": {"id": "best-of-n"}, "run": {"output": "out"}}
    assert code_of(Config.load(Source(sections, tmp_path)), tmp_path) == {}
