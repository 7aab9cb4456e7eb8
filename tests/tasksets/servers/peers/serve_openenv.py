import base64
import time

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from hosting import EVENTS, host
from mcp.types import ImageContent
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, ConcurrencyConfig, Observation, State


class Guess(Action):
    """Guess the number."""

    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    """A wrong guess costs 0.25. Negative guesses break it, each in its own way."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    number = None

    def reset(self, seed=None, split=None, index=None, offset=0):
        self.number = offset + (100 + index if split else seed)
        EVENTS.append("reset")
        return Hint(hint=f"Guess {self.number}.", metadata={"private": "for debugging"})

    def step(self, action):
        if action.number == -1:
            raise RuntimeError("the dice are lost")
        if action.number == -2:
            return Hint(hint=None)
        if action.number == -3:
            return Hint()
        if action.number == -4:
            self.number = None  # So that no later test hears of its closing.
            time.sleep(600)
        right = action.number == self.number
        return Hint(hint="Right." if right else "Wrong.", reward=True if right else -0.25, done=right)

    def close(self):
        if self.number is not None:
            EVENTS.append("closed")


class Listed(Guessing):
    def list_splits(self):
        return ["test"]

    def list_tasks(self, split):
        return [{"index": 0}, {"index": 1}]


class Safe(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    opened = False

    def __init__(self):
        mcp = FastMCP("safe")

        @mcp.tool
        def dial(code: int) -> str:
            """Try a code."""
            if code < 0:
                raise ToolError("Codes are positive.")
            if code == 13:
                raise KeyError("tumbler not found")
            self.opened = code == 42
            return "Open." if self.opened else "Shut."

        @mcp.tool
        def look() -> ImageContent:
            return ImageContent(type="image", data=base64.b64encode(b"pixels").decode(), mimeType="image/png")

        super().__init__(mcp)

    def reset(self, **_):
        return Observation(metadata={"task": "Open the safe."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.reward, observation.done = float(self.opened), self.opened
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


class Rehearsed(Safe):
    """OpenEnv calls these tools itself, and not through FastMCP. One takes the name of a tool of FastMCP's."""

    _mode = "simulation"

    def __init__(self):
        super().__init__()

        @self.tool(mode="simulation")
        def drill(depth: int) -> str:
            self.opened = 10 // depth == 1
            return "Drilled."

        @self.tool(mode="simulation")
        def look() -> str:
            raise RuntimeError("the lamp is out")

        @self.tool()
        def pry(force: int) -> str:
            raise RuntimeError("the crowbar snapped")


impatient = ConcurrencyConfig(max_concurrent_envs=8, session_timeout=3)
host(
    {
        "guessing": create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=64),
        "listed": create_fastapi_app(Listed, Guess, Hint, max_concurrent_envs=64),
        "single": create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=1),
        "impatient": create_fastapi_app(Guessing, Guess, Hint, concurrency_config=impatient),
        "rehearsed": create_fastapi_app(Rehearsed, CallToolAction, CallToolObservation, max_concurrent_envs=64),
        "safe": create_fastapi_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=64),
    }
)
