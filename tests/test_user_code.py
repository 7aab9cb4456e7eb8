"""The user's files and packages beside a config."""

import pickle
import subprocess
import sys

import pytest

from rollout_farm import ConfigError
from rollout_farm.plugins import load_object

SHOP = {
    "shop/__init__.py": "",
    "shop/prices.py": "PRICE = 1",
    "shop/envs/__init__.py": "",
    "shop/envs/env.py": "from ..prices import PRICE\nclass Env:\n    price = PRICE",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Makes a config's folder. What was imported from it is forgotten after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(files, name="project"):
        for path, text in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text)
        return tmp_path / name

    yield make
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


@pytest.mark.parametrize("order", [1, -1])
def test_both_spellings_give_one_class(write, order):
    folder = write(SHOP)
    first, second = (load_object(each, folder) for each in ["shop/envs/env.py:Env", "shop.envs.env:Env"][::order])
    assert first is second
    assert (first.__module__, first.price) == ("shop.envs.env", 1)


def test_a_package_may_lie_deeper_and_define_its_class_at_the_top(write):
    folder = write({f"src/{path}": text for path, text in (SHOP | {"shop/__init__.py": "class Top: ..."}).items()})
    assert load_object("src/shop/envs/env.py:Env", folder).__module__ == "shop.envs.env"
    assert load_object("src/shop/__init__.py:Top", folder) is load_object("shop:Top", folder)


@pytest.mark.parametrize("reference", ["shop/envs/env.py:Env", "single.py:Env"])
def test_a_pickle_opens_where_the_folder_has_another_name(write, reference):
    files = SHOP | {"__init__.py": "", "single.py": "class Env:\n    price = 1"}
    data, elsewhere = pickle.dumps(load_object(reference, write(files))()), write(files, "copy_of_the_job")
    program = "import pathlib, pickle, sys; from rollout_farm.plugins import load_object\n"
    program += "load_object(sys.argv[1], pathlib.Path(sys.argv[2])); print(pickle.load(sys.stdin.buffer).price)"
    assert subprocess.check_output([sys.executable, "-c", program, reference, elsewhere], input=data) == b"1\n"


def test_a_single_file_imports_its_siblings_and_the_library_that_it_is_named_for(write):
    text = "import math, yaml\nfrom shop.prices import PRICE\nvalue = yaml.safe_load('2') + math.floor(PRICE)"
    assert load_object("yaml.py:value", write(SHOP | {"yaml.py": text, "math.py": ""})) == 3


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("reference", "files"),
    [
        ("yaml/env.py:Env", {"yaml/__init__.py": "", "yaml/env.py": "class Env: ..."}),
        ("yaml.env:Env", {"yaml/__init__.py": "", "yaml/env.py": "class Env: ..."}),
        ("time.env:Env", {"time/__init__.py": "", "time/env.py": "class Env: ..."}),
        ("env.py:Env", {"env.py": "import helper\nclass Env: ...", "helper.py": "import yaml", "yaml.py": ""}),
    ],
)
def test_a_name_that_an_installed_package_has_is_refused(write, monkeypatch, reference, files):
    monkeypatch.chdir(folder := write(files))
    with pytest.raises(ConfigError, match=r"'(yaml|time)' in .*project has the name of .*rename yours"):
        load_object(reference, folder)


def test_a_folder_of_data_hides_no_installed_package(write):
    assert load_object("yaml:safe_load", write({"yaml/rows.txt": ""}))("2") == 2


def test_each_config_gets_its_own_package_of_one_name(write):
    one, two = write(SHOP, "one"), write(SHOP | {"shop/prices.py": "PRICE = 2"}, "two")
    assert [load_object("shop.envs.env:Env", folder).price for folder in (one, two, one)] == [1, 2, 1]


def test_a_config_gets_its_own_package_whatever_several_earlier_ones_have_of_that_name(write):
    one, two, three = (write(SHOP | {"shop/prices.py": f"PRICE = {n}"}, str(n)) for n in (1, 2, 3))
    assert [load_object("shop.envs.env:Env", folder).price for folder in (one, two, three, one)] == [1, 2, 3, 1]
    assert [load_object("shop.envs.env:Env", folder).price for folder in (two, one, three, two)] == [2, 1, 3, 2]
    sys.path.remove(str(two))
    assert load_object("shop.envs.env:Env", one).price == 1


def test_two_modules_of_one_name_in_one_config_are_refused(write):
    folder = write({f"{part}/{name}.py": "import helper" for part in "ab" for name in ("env", "helper")})
    load_object("a/env.py:helper", folder)
    with pytest.raises(ConfigError, match=r"'helper' in .*/b has the name of .*/a/helper.py"):
        load_object("b/env.py:helper", folder)


def test_a_failed_import_says_where_and_what_to_do(write):
    folder = write(SHOP | {"loose/env.py": "from . import other", "shop/broken.py": "\nimport absent_library"})
    with pytest.raises(ConfigError, match=r"loose/env.py, line 1, failed to import.*with an __init__.py"):
        load_object("loose/env.py:Env", folder)
    with pytest.raises(ConfigError, match=r"shop.broken, line 2, failed to import.*absent_library"):
        load_object("shop.broken:Env", folder)


def test_a_mistyped_module_of_a_package_is_the_one_that_is_named(tmp_path):
    (tmp_path / "bazaar").mkdir()
    (tmp_path / "bazaar/__init__.py").touch()
    with pytest.raises(ConfigError, match=r"No module named 'bazaar\.evn'"):
        load_object("bazaar.evn:Shop", tmp_path)
