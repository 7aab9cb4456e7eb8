"""What an exception in the user's code shows of its cause. Its text shows nothing, as the agent may write it."""

import dis
import errno
import inspect
import socket
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType

from rollout_farm.errors import FarmError, first_of

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent),
    "<",
)
_NO_ROUTE = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH)
_LONGEST_CHAIN = 20


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and those that led to it."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield (error := first_of(error))
        error = error.__cause__ or error.__context__


def frames(error: BaseException) -> list[TracebackType]:
    """From the outermost to the one that raised."""
    found, entry = [], error.__traceback__
    while entry:
        found.append(entry)
        entry = entry.tb_next
    return found


def file_of(frame: TracebackType) -> str:
    return frame.tb_frame.f_code.co_filename


def source_of(function: Callable[..., object]) -> str:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")


def instruction_of(frame: TracebackType) -> str:
    return dis.opname[frame.tb_frame.f_code.co_code[frame.tb_lasti]]


def own_frame(error: BaseException, home: str = "") -> TracebackType:
    """The innermost that is in no library. `home` is a file of the user's, which may itself be installed as one."""

    def is_own(file: str) -> bool:
        return bool(home and Path(file).parent == Path(home).parent) or not file.startswith(_NOT_THE_USERS)

    found = frames(error)
    return next((frame for frame in reversed(found) if is_own(file_of(frame))), found[-1])


def is_in_users_code(error: BaseException) -> bool:
    """Whether it passed through the user's code, and is not one of ours, which speak for themselves."""
    own = any(not file_of(frame).startswith(_NOT_THE_USERS) for frame in frames(error))
    return own and not isinstance(error, FarmError)


def place_of(error: BaseException, home: str = "") -> str:
    """Such as "KeyError at tasks.py:12": the same wherever one bug strikes."""
    if not error.__traceback__:
        return type(error).__name__
    frame = own_frame(error, home)
    return f"{type(error).__name__} at {Path(file_of(frame)).name}:{frame.tb_lineno}"


def is_typo(error: BaseException, home: str) -> bool:
    """Whether a line of the file `home` names a global or a module that does not exist, which no input can cause."""
    if not isinstance(error, NameError | ImportError) or not (found := frames(error)):
        return False
    return file_of(found[-1]) == home and instruction_of(found[-1]) in ("LOAD_GLOBAL", "IMPORT_NAME", "IMPORT_FROM")


def was_turned_away(error: BaseException) -> bool:
    """Whether a service was not there, or was too busy to look at the request."""
    return any(
        _status(each) in (429, 503)
        or isinstance(each, ConnectionRefusedError | socket.gaierror)
        or (isinstance(each, OSError) and each.errno in _NO_ROUTE)
        for each in chain(error)
    )


def is_outage(error: BaseException) -> bool:
    """Whether a service turned a request away, or broke down over it."""
    return was_turned_away(error) or any(
        _status(each) in (502, 504)
        or isinstance(each, ConnectionResetError)
        or (isinstance(each, OSError) and each.errno == errno.ETIMEDOUT)
        for each in chain(error)
    )


def _status(error: BaseException) -> object:
    """By the names of httpx, requests and the providers' SDKs, and of aiohttp and urllib."""
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
