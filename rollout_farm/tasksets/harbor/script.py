"""What can be told of a task's test.sh by reading it. Where it is in doubt, the script is left to run as it is."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

PRIVATE_REWARD = "/proc/self/fd/8"
"""A file without a name, which only the test script and its children hold open."""

_REDIRECT = re.compile(r"""(?<=>)[ \t]*(["']?)/logs/verifier/reward\.txt\1(?![\w./])""")
_ZERO = r"""(?:echo|printf) ["']?0(?:\.0+)?(?![.\d])"""
_SAYS_ONE = r"""(?:echo|printf) ["']?1(?:\.0+)?(?:\\n)?["']? ?(?:>.*(?i:reward).*)?"""
_ONE = rf"(?:{_SAYS_ONE}|(?i:\w*(?:reward|score))=1(?:\.0+)?)$"
_PLAIN_LINES = r"(?:(?!(?:if|elif|else|fi)\b).*\n)*?"
_THEN_ONE = rf"\nthen\n{_PLAIN_LINES}{_ONE}"
_IS_ZERO = r"""\}?"? (?:-eq|==?) "?0"? \]"""
# What follows a command whose success is the way to a reward of 1.
_DECIDES = re.compile(
    rf"""\nif \[+ "?\$\?{_IS_ZERO}\]?{_THEN_ONE}"""
    rf"""|\n(\w+)=\$\?\n(?:(?!\1=).*\n)*?if (?!.*(?:\|\|| -o |!)).*\$\{{?\1{_IS_ZERO}.*{_THEN_ONE}"""
    rf"""|\nif \[+ "?\$\?"? (?:-ne|!=) "?0"? \]+\nthen\n{_PLAIN_LINES}else\n{_PLAIN_LINES}{_ONE}"""
    rf"""|\n&&\n{_ONE}""",
    re.MULTILINE,
)
# Options of pytest that have no say in which tests run, or in what counts as a failure.
_FLAG = re.compile(
    r"-[qvsxl]+|-r\w+|--(verbose|quiet|no-header|no-summary|disable-warnings|exitfirst|showlocals|noconftest"
    r"|json-report|strict-markers)"
)
_WITH_VALUE = re.compile(
    r"-W|--(ctrf|junit-?xml|json-report-file|tb|color|durations|timeout|maxfail|capture|rootdir|confcutdir|basetemp"
    r"|import-mode|log-[\w-]+)"
)


@dataclass(frozen=True, slots=True)
class PytestCall:
    paths: tuple[str, ...]
    """Relative to /tests. The folder itself is "."."""
    decides: bool
    """Whether a reward of 1 means that it succeeded."""


def with_private_reward(script: str) -> str | None:
    """The script, writing to `PRIVATE_REWARD`. None unless it does nothing with reward.txt but redirect to it."""
    lines = [line for line in _code(script).splitlines() if "reward.txt" in line]
    for line in lines:
        parts = _REDIRECT.split(line)[::2]
        quoted = any(part.count(quote) % 2 for part in parts[:-1] for quote in "'\"")
        if quoted or "reward.txt" in "".join(parts):
            return None
    # A script that only ever writes 0 leaves the rest to some other program.
    only_zeros = all(re.search(_ZERO, line) and len(re.findall("echo|printf", line)) == 1 for line in lines)
    if only_zeros or not _is_shell(script) or re.search(r"\b8[<>]", script):
        return None
    return _REDIRECT.sub(PRIVATE_REWARD, script)


def pytest_calls(script: str) -> Iterator[PytestCall]:
    """The calls that run whole files of /tests, and that either decide the reward or are made in any case."""
    statements = _statements(script) if _is_shell(script) else []
    one_way = sum(bool(re.match(_ONE, statement)) for statement in statements) == 1
    depth = 0
    for at, statement in enumerate(statements):
        before, after = statements[:at], "".join(f"\n{each}" for each in statements[at + 1 :])
        if before[-1:] != ["||"] and (paths := _paths(statement, before)):
            decides = re.match(_THEN_ONE, after, re.MULTILINE) if statement.startswith("if ") else _DECIDES.match(after)
            if decides and one_way and not statement.startswith(("if !", "!")):
                yield PytestCall(paths, decides=True)
            elif not depth and not after.startswith("\n||"):
                yield PytestCall(paths, decides=False)
        depth += bool(re.match(r"(if|case|for|while|until) |.*\{$", statement))
        depth -= bool(re.match(r"(fi|esac|done)\b|\}", statement))


def _is_shell(script: str) -> bool:
    return not script.startswith("#!") or bool(re.match(r"#!.*\b(ba|da)?sh\b", script))


def _code(script: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*|[ \t]#[^'\"\n]*$", "", script).replace("\\\n", " ")


def _statements(script: str) -> list[str]:
    """One for each command, `then`, `else`, `&&` and `||`. The condition of an `if` stays whole."""
    statements: list[str] = []
    for part in re.split(r"[;\n]", _code(script)):
        part = " ".join(part.split())
        statements += [part] if part.startswith("if ") else re.split(r"(^then\b|^else\b|&&|\|\|)", part)
    return [statement.strip() for statement in statements if statement.strip()]


def _paths(statement: str, before: list[str]) -> tuple[str, ...]:
    """What a call of pytest is given. Empty for any other command, and where it may run only some of the tests."""
    command, _, pipe = re.sub(r" [\d&]?>>?(&\d| ?\S+)", "", statement).partition("|")
    try:
        words = shlex.split(command)
    except ValueError:
        return ()
    runners = [at for at, word in enumerate(words) if re.fullmatch(r"(.*/)?py\.?test", word)]
    pipe_hides_status = pipe and (pipe.startswith("|") or not any("pipefail" in each for each in before))
    if not runners or pipe_hides_status or words[0] == "echo" or any("PYTEST_" in each for each in [*before, command]):
        return ()
    in_tests = [each.rstrip("/") for each in before if each.startswith("cd ")][-1:] == ["cd /tests"]
    paths, arguments = [], iter(words[runners[-1] + 1 :])
    for word in arguments:
        copied = any(each.startswith("cp ") and f" /tests/{word.rpartition('/')[2]} " in each for each in before)
        if _WITH_VALUE.fullmatch(word):
            next(arguments, None)
        elif word == "-p" and next(arguments, "").startswith("no:"):
            continue
        elif word == "/tests" or word.startswith("/tests/"):
            paths.append(word.removeprefix("/tests").strip("/") or ".")
        elif copied or (in_tests and not word.startswith(("-", "/"))):
            paths.append(word.rpartition("/")[2] if copied else word)
        elif not (_FLAG.fullmatch(word) or _WITH_VALUE.fullmatch(word.partition("=")[0])):
            return ()
    return tuple(paths or (["."] if in_tests else []))
