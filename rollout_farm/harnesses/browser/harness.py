"""The `browser` harness."""

import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from pydantic import Field

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.base import Assignment, Exit, Harness
from rollout_farm.harnesses.browser import actions, chromium
from rollout_farm.harnesses.browser.window import Window
from rollout_farm.harnesses.react import Loop
from rollout_farm.runtimes.base import Runtime, Sandbox
from rollout_farm.trace.messages import Image, Message, Text

_LONGEST_URL = 300


class Browser(Harness):
    """Ends at the first reply without a tool call."""

    system_prompt: str = (
        "You solve tasks with a web browser, which you see in screenshots. "
        "When you are done, give your answer without calling a tool."
    )
    """This system prompt is used where neither the taskset nor the task has one."""
    start_url: str = "about:blank"
    """The browser opens this page first, unless the task sets `BROWSER_START_URL` for its sandbox or its agent."""
    width: int = Field(1024, ge=100, le=4096)
    """The width of the window and of each screenshot, in pixels. An engine's image tokens grow with the size."""
    height: int = Field(768, ge=100, le=4096)
    """The height of the window and of each screenshot, in pixels."""
    executable: str | None = None
    """Chromium's name or path in the sandbox. By default it is the first on PATH of `chromium-headless-shell`,
    `chromium`, `chromium-browser` and `google-chrome`.
    """
    args: tuple[str, ...] = ()
    """Chromium also gets these flags."""
    compact_at: float | None = Field(0.8, gt=0, lt=1)
    """The history is summarised when it fills this share of the context window. With null it never is."""

    shows_images = True

    @property
    def shares_key(self) -> bool:
        return False

    @property
    def _names(self) -> tuple[str, ...]:
        return (self.executable,) if self.executable else chromium.NAMES

    def check(self, runtime: Runtime, has_tools: bool) -> None:
        if not runtime.isolates and not any(map(shutil.which, self._names)):
            raise ConfigError(chromium.missing(self._names))

    async def probe(self, sandbox: Sandbox) -> None:
        try:
            async with self._window(sandbox, None, {}) as (window, _):
                await window.screenshot()
        except Failure as failure:
            if failure.component != "harness":
                raise
            raise ConfigError(failure.message) from None

    async def run(self, assignment: Assignment) -> Exit | None:
        assert assignment.sandbox is not None
        async with self._window(assignment.sandbox, assignment.user, assignment.env) as (window, start_url):
            if problem := await window.go_to(start_url):
                raise Failure("harness", f"the first page, {start_url:.{_LONGEST_URL}}, did not open: {problem}")
            await window.settle()
            return await Loop(
                assignment=assignment,
                system_prompt=self.system_prompt,
                tool=actions.tool(self.width, self.height),
                use=partial(actions.perform, window, start_url),
                look=partial(_screenshot, window),
                compact_at=self.compact_at,
            ).run()

    @asynccontextmanager
    async def _window(
        self, sandbox: Sandbox, user: str | None, env: Mapping[str, str]
    ) -> AsyncIterator[tuple[Window, str]]:
        async with chromium.running(sandbox, self._names, self.args, user, env) as (devtools, start_url):
            window = Window(devtools, self.width, self.height)
            await window.open()
            yield window, start_url or self.start_url


async def _screenshot(window: Window) -> Message:
    """A user's message, since many chat templates and APIs take no image in a tool's result."""
    picture = Image(f"data:image/png;base64,{await window.screenshot()}")
    return Message("user", (Text(f"The browser shows {await window.url():.{_LONGEST_URL}}"), picture))
