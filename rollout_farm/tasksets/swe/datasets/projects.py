"""How the projects of SWE-bench and SWE-Gym are tested, for the rows that were published without an eval script.

The commands are those of `swebench` 4.1 and of SWE-Gym's fork of it, neither of which installs beside `swebench` 5.
"""

import re
import shlex
from dataclasses import dataclass, replace

_NOT_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_PIP = "python -m pip install"
_LOCALE = "export LANG=en_US.UTF-8 LANGUAGE=en_US:en LC_ALL=en_US.UTF-8"
_COPY = "python setup.py install"
_SERIAL = "pytest -n0 -rA"


@dataclass(frozen=True, slots=True)
class Project:
    parser: str = "parse_log_pytest"
    """By its name in `swebench`."""
    test: str = "pytest -rA"
    install: str = f"{_PIP} -e ."
    """It runs after the patch, which may have changed compiled code or the requirements."""
    set_up: str = ""


SWE_BENCH = {
    "astropy/astropy": Project("parse_log_pytest_v2", install=f"{_PIP} -e .[test] --verbose"),
    "django/django": Project(
        "parse_log_django", "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1"
    ),
    "marshmallow-code/marshmallow": Project(install=f"{_PIP} -e .[dev]"),
    "matplotlib/matplotlib": Project("parse_log_matplotlib"),
    "mwaskom/seaborn": Project("parse_log_seaborn", "pytest --no-header -rA", f"{_PIP} -e .[dev]"),
    "pallets/flask": Project(),
    "psf/requests": Project("parse_log_pytest_options", install=f"{_PIP} ."),
    "pvlib/pvlib-python": Project(install=f"{_PIP} -e .[all]"),
    "pydata/xarray": Project(),
    "pydicom/pydicom": Project("parse_log_pytest_options"),
    "pylint-dev/astroid": Project(),
    "pylint-dev/pylint": Project("parse_log_pytest_options"),
    "pytest-dev/pytest": Project(),
    "pyvista/pyvista": Project(),
    "scikit-learn/scikit-learn": Project(
        "parse_log_pytest_v2", install=f"{_PIP} -v --no-use-pep517 --no-build-isolation -e ."
    ),
    "sphinx-doc/sphinx": Project("parse_log_pytest_v2", "tox --current-env -epy39 -v --", f"{_PIP} -e .[test]"),
    "sqlfluff/sqlfluff": Project(),
    "sympy/sympy": Project(
        "parse_log_sympy", "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning bin/test -C --verbose"
    ),
}
# Its makers also install again what the image has at fixed versions. That is left out.
SWE_GYM = {
    "bokeh/bokeh": Project(test=_SERIAL),
    "conan-io/conan": Project(
        test=f"PYTHONPATH=${{PYTHONPATH:-}}:$PWD {_SERIAL}",
        install=f'for kind in "" _server _dev; do {_PIP} -r "conans/requirements$kind.txt"; done',
    ),
    "dask/dask": Project(test=f"{_SERIAL} --color=no", install=f"{_PIP} --no-deps -e ."),
    "facebookresearch/hydra": Project(test="pytest -rA --tb=long"),
    "getmoto/moto": Project(test=_SERIAL, install="make init"),
    "iterative/dvc": Project(install=f"{_PIP} -e .[tests,dev,all_remotes,all,testing]"),
    "modin-project/modin": Project(test=_SERIAL),
    "pandas-dev/pandas": Project(
        test="pytest -rA --tb=long", install=f"{_PIP} -ve . --no-build-isolation -Ceditable-verbose=true"
    ),
    "project-monai/monai": Project(install="python setup.py develop"),
    "pydantic/pydantic": Project(
        "parse_log_pytest_v2",
        "pytest -rA --tb=short -vv -o console_output_style=classic --no-header",
        'export PATH="$HOME/.local/bin:$PATH"; pdm add pre-commit; make install',
    ),
    "python/mypy": Project(test=f"{_SERIAL} -k", install=f"{_PIP} -r test-requirements.txt; {_PIP} -e ."),
}


def project_of(repo: str, version: str) -> Project:
    project = (SWE_BENCH | SWE_GYM)[repo]
    match repo, tuple(map(int, re.findall(r"\d{1,12}", version)[:2])):
        case "astropy/astropy", (0 | 1, _):
            return replace(project, test="pytest -rA -vv -o console_output_style=classic --tb=no")
        case "django/django", (1, 4 | 5 | 6):
            return replace(project, install=_COPY)
        case "django/django", (1 | 2, _) as numbers:
            test = "./tests/runtests.py --verbosity 2" if numbers == (1, 9) else project.test
            return replace(project, test=test, set_up=f"{_LOCALE} PYTHONIOENCODING=utf8", install=_COPY)
        case "django/django", (3, _):
            return replace(project, set_up=f"sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen; {_LOCALE}")
        case "matplotlib/matplotlib", (1 | 2, _):
            return replace(project, install=f"python setup.py build; {_COPY}")
        case "matplotlib/matplotlib", (3, 8 | 9):
            return replace(project, install=f"{_PIP} --no-build-isolation -e .[dev]")
        case "mwaskom/seaborn", (0, 11):
            return replace(project, install=f"{_PIP} -e .")
        case "bokeh/bokeh", (0 | 1 | 2, _):
            return replace(project, install="echo 1 | python setup.py develop")
        case "iterative/dvc", numbers if numbers < (3,):
            return replace(project, install=f"{project.install}; {_PIP} 'numpy<=1.20'; {_PIP} 'pytest<8'")
        case "python/mypy", numbers if numbers >= (1, 7):
            return replace(project, test="pytest -rA -k")
    return project


def copies_the_code(install: str) -> bool:
    """Whether the tests may import an installed copy, which no patch reaches until it is installed again."""
    return not re.search(r"\s(-v?e|--editable|develop)\b|\bmake (init|install)|conans/requirements", install)


def selection(repo: str, test_patch: str) -> str:
    """The test command's arguments: what the test patch changes, as the project's runner names it."""
    changed = re.findall(r"^(?:diff --git a/.*|\+\+\+) b/([^\t\r\n]+)", test_patch, re.MULTILINE)
    names = [path for path in dict.fromkeys(changed) if not path.endswith(_NOT_TESTS)]
    if repo == "django/django":
        names = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in names]
    return shlex.join(names)


def mypy_cases(test_patch: str) -> str:
    return shlex.quote(" or ".join(re.findall(r"\[case ([^\]]+)\]", test_patch)))
