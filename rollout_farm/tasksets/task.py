"""One unit of work."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec
import xxhash
from pydantic import ConfigDict, Field

from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import Settings
from rollout_farm.trace.messages import Message

_ENCODER = msgspec.json.Encoder(enc_hook=str, order="deterministic")


class McpServer(Settings):
    """A tool server that the task brings. Its URL or command is as seen from inside the sandbox."""

    name: str
    transport: Literal["sse", "streamable-http", "stdio"]
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    command: str | None = None
    args: tuple[str, ...] = ()


class Task(Settings):
    """One piece of work. Subclass it to add typed fields of your own. It travels to other nodes, so it must pickle."""

    model_config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    """The task's name, which must be unique within its taskset and the same from run to run."""
    prompt: str | tuple[Message, ...]
    """What the agent is asked: the user's text, or a conversation that ends with the user's turn."""
    answer: str | None = None
    """What rewards compare the reply with. No harness or sandbox sees it, or `info`."""
    info: dict[str, Any] = Field(default_factory=dict)
    """Anything else that your hooks need to know about the task."""
    system_prompt: str | None = None
    """It replaces the taskset's default system prompt. A `system_prompt` in the config wins over both."""
    sandbox: SandboxSpec | None = None
    """The sandbox that the task needs. Without it, a rollout that needs a sandbox gets the runtime's default one."""

    needs_shell: ClassVar[bool] = False
    """Set it on a subclass whose tasks can be done only by running commands. The harness `chat` is then refused."""

    @property
    def expected_seconds(self) -> float | None:
        """Override it to say roughly how long a rollout takes, so that the longest tasks can start first."""
        return None

    def content(self) -> str:
        """A digest that two copies of one task share, whatever their ids."""
        return self.model_copy(update={"id": "-"}).digest()

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(_ENCODER.encode(self.model_dump(warnings=False)))


@dataclass(frozen=True, slots=True)
class Refused:
    """What `tasks` yields in place of a task that cannot be run. It is reported beside the others' score."""

    id: str
    """The id that the task would have had."""
    cause: str
    """What is wrong, and what to do about it."""
