"""The attempt's sandbox, as a runtime of verifiers'."""

# mypy: disable-error-code="import-not-found,misc"

import base64
import re
from collections.abc import Awaitable, Callable
from typing import Any

from verifiers.v1.errors import SandboxError
from verifiers.v1.runtimes import BaseRuntimeInfo, ProgramResult, Runtime
from verifiers.v1.utils.paths import CACHE_DIR

from .messages import Fault

_MOST_BYTES = 64 << 20
_LOOPBACK = re.compile(r"http://127\.0\.0\.1:\d+")


class SandboxRuntime(Runtime):
    """The attempt opens and closes the sandbox, and sets its network policy."""

    supports_user = True

    def __init__(self, config: Any, place: int, workdir: str | None, ask: Callable[..., Awaitable[Any]]) -> None:
        super().__init__(name := f"sandbox-{place}")
        self.config = config.model_copy(update={"workdir": workdir}) if workdir else config
        self.info = BaseRuntimeInfo(id=name)
        self.fault: Fault | None = None
        """The sandbox's own failure, which stands even if a reward catches it."""
        self.place, self.is_box, self._ask = place, False, ask
        self._origins: dict[str, str] = {}
        """Of verifiers' servers on this node: where programs in the sandbox reach each."""

    async def start(self) -> None:
        pass

    async def teardown(self) -> None:
        pass

    async def prepare_execution(self, routes: list[str] | None) -> None:
        """An attempt sets its own sandbox's network as its agent starts. One of the episode's may have no agent."""
        if self.is_box and routes is not None:
            await self._call("restrict")

    async def expose_to_sandbox(self, urls: list[str]) -> None:
        """A harness may call them from this process or from the sandbox, so they are replaced only on the way in."""
        for origin in {match[0] for url in urls if (match := _LOOPBACK.match(url))} - self._origins.keys():
            self._origins[origin] = await self._call("expose", url=origin)

    def _inside(self, text: str) -> str:
        return _LOOPBACK.sub(lambda match: self._origins.get(match[0], match[0]), text) if self._origins else text

    async def run(self, argv: list[str], env: dict[str, str]) -> Any:
        env = {name: self._inside(value) for name, value in self.process_env(env).items()}
        return ProgramResult(*await self._call("run", argv=list(map(self._inside, argv)), env=env, user=self.user))

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        await self.run(["sh", "-c", '"$@" >"$0" 2>&1 &', log, *argv], env)

    async def prepare_uv_script(self, script: Any, env: dict[str, str] | None = None, **options: Any) -> Any:
        """Each sandbox would download the script's packages anew, so one that sees this node's cache uses it."""
        cache = CACHE_DIR / "uv"
        cache.mkdir(parents=True, exist_ok=True)
        if (await self.run(["test", "-w", str(cache)], {})).exit_code == 0:
            env = {"UV_CACHE_DIR": str(cache)} | (env or {})
        return await super().prepare_uv_script(script, env, **options)

    async def write(self, path: str, data: bytes) -> None:
        data = self._inside(data.decode("latin-1")).encode("latin-1")
        await self._call("write", path=path, data=base64.b64encode(data).decode())

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        limit = _MOST_BYTES if max_bytes is None else min(max_bytes, _MOST_BYTES)
        return base64.b64decode(await self._call("read", path=path, limit=limit))

    async def _call(self, method: str, **arguments: Any) -> Any:
        try:
            return await self._ask(method, **arguments)
        except Fault as fault:
            if fault.blame == "file":
                raise SandboxError(fault.message) from None
            self.fault = fault
            raise
