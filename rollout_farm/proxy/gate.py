"""Holds an agent's next turn while its rollout, in another process, checks the taskset's stop conditions."""

import asyncio


class Gate:
    def __init__(self) -> None:
        self.reached = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()
        self._verdict: asyncio.Future[bool] | None = None

    async def halts(self) -> bool:
        async with self._one_at_a_time:
            self._verdict = asyncio.get_running_loop().create_future()
            self.reached.set()
            try:
                return await self._verdict
            finally:
                self.reached.clear()

    def decide(self, halt: bool) -> None:
        self.reached.clear()
        if self._verdict and not self._verdict.done():
            self._verdict.set_result(halt)
