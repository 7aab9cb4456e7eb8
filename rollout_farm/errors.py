"""Every exception that we raise on purpose. All of them pickle, so they survive a Ray call.

FarmError
├── ConfigError      bad config or input: exit status 2
├── RunError         the run cannot go on: exit status 1
│   └── StorageError
├── Failure          a part of ours failed one attempt; never a reward
│   ├── BadImage     the task's image does not exist or does not build
│   └── Unexplained  it may as well be the agent's doing; `blame.py` finds out
└── ApiError         one model call is refused, in its dialect's own shape
"""

import shlex
import sys
from typing import Literal

Component = Literal[
    "engine",
    "account",
    "proxy",
    "sandbox",
    "image",
    "harness",
    "setup",
    "tool",
    "environment",
    "grader",
    "judge",
    "program",
    "store",
    "worker",
    "replay",
]
ApiErrorKind = Literal["invalid", "overflow", "unauthorized", "not_found", "too_large", "rate_limited", "unavailable"]


class FarmError(Exception):
    """Its message names the cause, and is shown without a traceback."""


class ConfigError(FarmError):
    pass


class RunError(FarmError):
    pass


class StorageError(RunError):
    pass


class Failure(FarmError):
    """`retry` is false where another attempt would fail the same way, such as an image that does not build."""

    cause = ""
    """If it stands for an exception in the user's code: one line that is the same wherever that bug strikes."""
    traceback = ""

    def __init__(self, component: Component, message: str, retry: bool = True) -> None:
        super().__init__(component, message, retry)
        self.component: Component = component
        self.message = message
        self.retry = retry

    def __str__(self) -> str:
        return f"{self.component}: {self.message}"


class BadImage(Failure):
    """The task's own image cannot be had on any node, so the task is set aside."""


class Unexplained(Failure):
    """Grading failed, or a sandbox or an environment is unusable, and nothing shows that the fault is ours."""


class ApiError(FarmError):
    """`param` is the request field at fault, if there is one."""

    def __init__(self, kind: ApiErrorKind, message: str, param: str | None = None) -> None:
        super().__init__(kind, message, param)
        self.kind: ApiErrorKind = kind
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


def describe(error: BaseException) -> str:
    """One line for an exception of anyone's: ours speak for themselves, others need their type."""
    if isinstance(error, FarmError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def install_command(extra: str) -> str:
    """It names this Python, because the `pip` on the PATH may be another environment's."""
    return f"uv pip install 'rollout-farm[{extra}]' --python {shlex.quote(sys.executable)}"


def counted(number: int, noun: str, plural: str = "") -> str:
    """'1 trace', '1,024 traces'."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def first_of(error: BaseException) -> BaseException:
    """What a task group's error is really about."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
