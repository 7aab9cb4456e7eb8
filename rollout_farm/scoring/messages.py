"""What a scorer and its reward process say to each other. Both ends are ours, so it is pickled.

The scorer calls "run" with a HookRequest, and gets a HookReply. Meanwhile the process calls "started" once the taskset
is loaded and the hook's own time begins, and then any of SANDBOX_METHODS.
"""

import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollout_farm.errors import describe
from rollout_farm.process.rpc import Codec
from rollout_farm.scoring.result import HookResult, failed
from rollout_farm.tasksets.hooks import Hook

SANDBOX_METHODS = ("exec", "write_file", "read_file", "upload", "download", "set_network", "expose", "alive")


@dataclass(frozen=True, slots=True)
class TasksetSpec:
    """How to make a taskset again. Users' objects stay pickled until the file with their classes is loaded."""

    cls: str
    settings: bytes
    folder: str


@dataclass(frozen=True, slots=True)
class HookRequest:
    taskset: TasksetSpec
    hook: str
    arguments: bytes
    state: dict[str, bytes | str] | None
    workdir: str | None


@dataclass(frozen=True, slots=True)
class HookReply:
    result: HookResult
    changed: dict[str, bytes]
    """The values of the attempt's state that the hook set or changed, pickled."""
    removed: list[str]

    def applied(self, hook: Hook, state: dict[str, Any]) -> HookResult:
        """The result, once the hook's changes have been made to `state`."""
        try:
            state.update({key: pickle.loads(data) for key, data in self.changed.items()})
        except Exception as error:
            return failed(hook, f"left a value in its state that cannot be read back: {describe(error)}")
        for key in self.removed:
            state.pop(key, None)
        return self.result


def pack_state(state: Mapping[str, Any]) -> dict[str, bytes | str]:
    """Each value pickled, or the reason why it cannot be: only a hook that uses such a value need fail."""
    packed: dict[str, bytes | str] = {}
    for key, value in list(state.items()):
        try:
            packed[key] = pickle.dumps(value)
        except Exception as error:
            packed[key] = describe(error)
    return packed


def _dump_error(error: BaseException) -> bytes:
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(describe(error)))
    return data


CODEC = Codec(pickle.dumps, pickle.loads, _dump_error, pickle.loads, max_bytes=sys.maxsize)
