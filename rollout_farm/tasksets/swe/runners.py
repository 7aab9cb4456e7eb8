"""The eval scripts of SWE-bench's projects that do not use pytest, for rows that were published without theirs."""

import re
import shlex

_NOT_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_LOCALE = "export LANG=en_US.UTF-8 LANGUAGE=en_US:en LC_ALL=en_US.UTF-8"
_SYMPY_WARNINGS = "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning"


def own_evaluation(repo: str, version: str, test_patch: str) -> dict[str, str] | None:
    """The columns that `swebench` 5 wants, with the commands that `swebench` 4.1 has for the project."""
    changed = re.findall(r"^diff --git a/.* b/(.*)", test_patch, re.MULTILINE)
    files = [path for path in changed if not path.endswith(_NOT_TESTS)]
    if repo == "django/django":
        modules = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in files]
        options = [] if version == "1.9" else ["--settings=test_sqlite", "--parallel", "1"]
        set_up, command = _django_set_up(version), ["./tests/runtests.py", "--verbosity", "2", *options, *modules]
    elif repo == "sympy/sympy":
        set_up, command = [], ["env", _SYMPY_WARNINGS, "bin/test", "-C", "--verbose", *files]
    else:
        return None
    lines = [
        *set_up,
        f"printf '%s\\n' {shlex.quote(test_patch)} | git apply - || exit",
        ": '>>>>> Start Test Output'",
        shlex.join(command),
        ": '>>>>> End Test Output'",
    ]
    parser = f"parse_log_{repo.partition('/')[0]}"
    return {"eval_script": "\n".join(lines) + "\n", "log_parser": parser, "eval_type": "pass_and_fail"}


def _django_set_up(version: str) -> list[str]:
    if version in ("1.4", "1.5", "1.6"):
        return ["python setup.py install"]
    if version.startswith(("1.", "2.")):
        return [f"{_LOCALE} PYTHONIOENCODING=utf8", "python setup.py install"]
    if version.startswith("3."):
        return ["sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen", _LOCALE]
    return []
