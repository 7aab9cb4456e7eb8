"""Scored, token-exact agent rollouts on Ray, streamed into Arrow shards."""

from typing import TYPE_CHECKING

from rollout_farm.exports import on_first_use

if TYPE_CHECKING:
    from rollout_farm.engines.base import Engine as Engine
    from rollout_farm.errors import ConfigError as ConfigError
    from rollout_farm.errors import Failure as Failure
    from rollout_farm.errors import FarmError as FarmError
    from rollout_farm.harnesses.base import Assignment as Assignment
    from rollout_farm.harnesses.base import Exit as Exit
    from rollout_farm.harnesses.base import Harness as Harness
    from rollout_farm.judges.base import Case as Case
    from rollout_farm.judges.base import Judge as Judge
    from rollout_farm.judges.base import Ruling as Ruling
    from rollout_farm.notebook import run as run
    from rollout_farm.programs.base import Agent as Agent
    from rollout_farm.programs.base import Program as Program
    from rollout_farm.programs.base import Team as Team
    from rollout_farm.proxy.rewriting import Block as Block
    from rollout_farm.runtimes.base import Runtime as Runtime
    from rollout_farm.runtimes.base import Sandbox as Sandbox
    from rollout_farm.runtimes.spec import SandboxSpec as SandboxSpec
    from rollout_farm.store.reader import open_run as open_run
    from rollout_farm.tasksets.base import Attempt as Attempt
    from rollout_farm.tasksets.base import Taskset as Taskset
    from rollout_farm.tasksets.hooks import Score as Score
    from rollout_farm.tasksets.hooks import metric as metric
    from rollout_farm.tasksets.hooks import reward as reward
    from rollout_farm.tasksets.hooks import shared_setup as shared_setup
    from rollout_farm.tasksets.hooks import stop as stop
    from rollout_farm.tasksets.hooks import tool as tool
    from rollout_farm.tasksets.task import Refused as Refused
    from rollout_farm.tasksets.task import Task as Task
    from rollout_farm.tokens.formats.base import ToolFormat as ToolFormat
    from rollout_farm.trace.credit import Credit as Credit
    from rollout_farm.trace.messages import Image as Image
    from rollout_farm.trace.messages import Message as Message
    from rollout_farm.trace.messages import Text as Text
    from rollout_farm.trace.messages import Tool as Tool
    from rollout_farm.trace.messages import ToolCall as ToolCall
    from rollout_farm.trace.outcome import Verdict as Verdict
    from rollout_farm.trace.trace import Trace as Trace
    from rollout_farm.trainers.feed import Feed as Feed
    from rollout_farm.trainers.logprobs import sampled_logprobs as sampled_logprobs
    from rollout_farm.trying.rollout import try_rollout as try_rollout

# Loaded on first use, so that `--help` and a trainer's `open_run` pay only for what they touch.
_EXPORTS = {
    "Agent": "programs.base",
    "Assignment": "harnesses.base",
    "Attempt": "tasksets.base",
    "Block": "proxy.rewriting",
    "Case": "judges.base",
    "ConfigError": "errors",
    "Credit": "trace.credit",
    "Engine": "engines.base",
    "Exit": "harnesses.base",
    "Failure": "errors",
    "FarmError": "errors",
    "Feed": "trainers.feed",
    "Harness": "harnesses.base",
    "Image": "trace.messages",
    "Judge": "judges.base",
    "Message": "trace.messages",
    "Program": "programs.base",
    "Ruling": "judges.base",
    "Runtime": "runtimes.base",
    "Sandbox": "runtimes.base",
    "SandboxSpec": "runtimes.spec",
    "Score": "tasksets.hooks",
    "Refused": "tasksets.task",
    "Task": "tasksets.task",
    "Taskset": "tasksets.base",
    "Team": "programs.base",
    "Text": "trace.messages",
    "Tool": "trace.messages",
    "ToolCall": "trace.messages",
    "ToolFormat": "tokens.formats.base",
    "Trace": "trace.trace",
    "Verdict": "trace.outcome",
    "metric": "tasksets.hooks",
    "open_run": "store.reader",
    "reward": "tasksets.hooks",
    "run": "notebook",
    "sampled_logprobs": "trainers.logprobs",
    "shared_setup": "tasksets.hooks",
    "stop": "tasksets.hooks",
    "tool": "tasksets.hooks",
    "try_rollout": "trying.rollout",
}
__all__ = list(_EXPORTS)
__getattr__ = on_first_use(__name__, _EXPORTS)
