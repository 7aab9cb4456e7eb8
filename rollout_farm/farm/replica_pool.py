"""Keeps one model's replicas running and on the current weights. A replica serves only once it has them."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

import aiohttp

from rollout_farm.engines import retrying
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.load import Load, read_load
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Policy, Weights, policy_of, update_replica
from rollout_farm.errors import ConfigError, FarmError, RunError
from rollout_farm.farm.proxy_host import EngineAccess
from rollout_farm.farm.scheduler.capacity import reading_seconds
from rollout_farm.farm.updates import ReplicaLost as ReplicaLost
from rollout_farm.farm.updates import RunningReplica as RunningReplica
from rollout_farm.farm.updates import Updates, reason_of

_FAILED_STARTS = 5
_RECONNECT_SECONDS = 2
_NO_LOAD_RETRY_SECONDS = 15
"""How long to wait before asking again, when a replica has not reported its load."""


Launcher = Callable[[int, str | None], AbstractAsyncContextManager[RunningReplica]]
"""Starts the replica with this index and API key, and ends it on leaving."""


class ReplicaPool:
    def __init__(
        self,
        model: Model,
        role: str,
        launch: Launcher,
        weights: Sequence[Weights],
        http: aiohttp.ClientSession,
        changed: Callable[[], None],
        say: Callable[[str], None],
        api_key: str | None = None,
    ) -> None:
        """`api_key` is for replicas of our own, if they may outlive this pool."""
        self._model, self._role, self._launch, self._http = model, role, launch, http
        self._changed, self._say = changed, say
        self._api_key = model.api_key() if model.base_url else api_key or secrets.token_hex(24)
        self._updates = Updates(model, weights, changed, say)
        self._window: int | None = None
        self._may_be_cpu = self._running = False
        self._last_loss_at = time.monotonic()
        """When a replica last went out of service."""
        count = (len(model.base_url) or model.replicas) if model.yields_tokens else 0
        self._failed_starts = [0] * count
        """How many of each replica's starts have failed in a row."""
        self._engine_counts: dict[str, int] = {}
        self.loads: dict[str, Load] = {}
        """The readings that nobody has taken yet, by URL. Only the policy's replicas are read."""

    @property
    def access(self) -> EngineAccess | None:
        """What a proxy needs to call the model. None until a first replica has reported its context window."""
        if self._model.yields_tokens and self._window is None:
            return None
        weights, policies = self._updates.weights, self._updates.policies
        policy = policy_of(weights[-1]) if weights else Policy()
        others = {url: each for url, each in policies.items() if each != policy}
        return EngineAccess(self._api_key, self._window, tuple(policies), policy, others, dict(self._engine_counts))

    @property
    def versions(self) -> dict[str, int]:
        """By URL, the version of each replica that serves."""
        return {url: policy.version for url, policy in self._updates.policies.items()}

    @property
    def context_window(self) -> int:
        return self._window or 1

    @property
    def serving(self) -> bool:
        return (self._updates.serving and self._window is not None) or not self._model.yields_tokens

    @property
    def awaits_checkpoint(self) -> bool:
        """Whether nothing can be served until the trainer sends one."""
        return self._updates.all_kept_out

    async def run(self) -> None:
        """Keep the replicas running until cancelled. Raises if the model cannot be served at all."""
        self._running = True
        async with asyncio.TaskGroup() as group:
            for index in range(len(self._failed_starts)):
                group.create_task(self._supervise(index))

    async def update(self, weights: Weights, only: Collection[str] | None = None) -> str | None:
        """Move the replicas to `weights`: all, or `only` those with these URLs, and any that starts later.

        On return, each of them that serves has the weights. If none takes them, the reason comes back.
        """
        if refusal := self._refusal_of([weights]):
            return refusal
        # A run that has nothing left to sample starts no replica.
        return await self._updates.offer(weights, only) if self._running else None

    def _refusal_of(self, weights: Sequence[Weights]) -> str | None:
        """Our own replicas keep calls with and without an adapter apart on a CPU. Nothing does on another's server."""
        if self._model.base_url and self._may_be_cpu and any(each.kind == "lora" for each in weights):
            return (
                "vLLM on a CPU gives an adapter to calls that ask for none, so a server in base_url takes adapters "
                "only if it runs on another device, with VLLM_SERVER_DEV_MODE=1 to say so; let the farm start vLLM"
            )
        return None

    async def _supervise(self, index: int) -> None:
        reported = ""
        while True:
            launch = self._attached(index) if self._model.base_url else self._launch(index, self._api_key)
            try:
                async with launch as replica:
                    reason, reported = await self._serve(replica), ""
            except (FarmError, ReplicaLost) as error:
                self._failed_starts[index] += 1
                self._check_hope(error)
                reason = reason_of(error)
            if not self._model.base_url:
                self._say(f"replica {index} is out of service, and will be started again: {reason}")
            elif reason != reported:
                self._say(f"server {index} is out of service, and will be used again when it is back: {reason}")
            reported, longest = reason, _RECONNECT_SECONDS if self._model.base_url else 60
            await asyncio.sleep(min(2 ** min(self._failed_starts[index], 10) - 1, longest))

    def _check_hope(self, error: Exception) -> None:
        """After a failed start: raise if no replica serves, and none is likely to."""
        reason, failures = reason_of(error), min(self._failed_starts)
        if self._window is None and isinstance(error, ConfigError):
            raise error from None
        # A fault in the config stops every replica, each time. A download that fails stops one, and goes on next time.
        if self._window is None and isinstance(error, FarmError) and failures >= min(len(self._failed_starts), 2):
            raise RunError(reason) from None
        if self._updates.serving:
            return
        if self._model.base_url:
            seconds = min(retrying.OUTAGE_SECONDS, self._model.timeout)
            if time.monotonic() - self._last_loss_at >= seconds:
                raise RunError(f"no replica is left, and none came back in {seconds:g} s: {reason}") from None
        elif failures >= _FAILED_STARTS:
            raise RunError(f"no replica is left, and {failures} restarts have failed: {reason}") from None

    async def _serve(self, replica: RunningReplica) -> str:
        """Gives the reason once it must be restarted. Raises if it did not get as far as serving."""
        url, weights, settled = replica.url, self._updates.weights, asyncio.Event()
        server = await inspect_server(url, self._model, self._api_key, self._http)
        self._may_be_cpu |= server.may_be_cpu
        if all(each.kind == "lora" for each in weights):
            if server.version and not self._model.base_url:
                raise ReplicaLost(f"it holds version {server.version}, and the run is back at the model's own weights")
            server.refuse_trained(url)
        if refusal := self._refusal_of(weights):
            raise ConfigError(refusal)
        load = await self._read_load(url)

        async def is_busy() -> bool:
            now = await self._read_load(url)
            return not now or bool(now.running or now.waiting)

        async def admit() -> str:
            await settled.wait()
            self._window = min(server.context_window, self._window or server.context_window)
            self._failed_starts[replica.index] = 0
            self.loads |= {url: load} if load else {}
            self._changed()
            return await self._keep_reading_load(replica)

        self._engine_counts |= {url: server.engines} if server.engines > 1 else {}
        try:
            reason = await first_reason([replica.watch(), self._updates.follow(replica, is_busy, settled), admit()])
        except FarmError as error:
            reason = reason_of(error)
        finally:
            self._engine_counts.pop(url, None)
        if not settled.is_set():
            raise RunError(reason)
        self._last_loss_at = time.monotonic()
        return reason

    async def _read_load(self, url: str) -> Load | None:
        return await read_load(url, self._api_key, self._http) if self._role == "policy" else None

    async def _keep_reading_load(self, replica: RunningReplica) -> str:
        """Read the replica's load until cancelled."""
        while True:
            load = await self._read_load(replica.url)
            # The queue of a replica that is paused for new weights says nothing of its load.
            if load and not self._updates.is_loading(replica.index):
                self.loads[replica.url] = load
            await asyncio.sleep(reading_seconds(len(self._failed_starts)) if load else _NO_LOAD_RETRY_SECONDS)

    @asynccontextmanager
    async def _attached(self, index: int) -> AsyncIterator[RunningReplica]:
        url = self._model.base_url[index]

        async def update(weights: Weights) -> None:
            await update_replica(url, weights, self._model, self._api_key, self._http)

        # Somebody else may restart it on old weights, so a server that has been away is admitted afresh.
        async def watch() -> str:
            timeout = aiohttp.ClientTimeout(total=self._model.hang_timeout)
            with suppress(aiohttp.ClientError, OSError):
                while True:
                    async with self._http.get(url.removesuffix("/v1") + "/health", timeout=timeout) as response:
                        if response.status >= 500:
                            break
                    await asyncio.sleep(1)
            return f"{url} does not answer"

        yield RunningReplica(index, url, update, watch)


async def first_reason(reasons: Sequence[Awaitable[str]]) -> str:
    tasks = [asyncio.ensure_future(reason) for reason in reasons]
    try:
        return await next(asyncio.as_completed(tasks))
    except ReplicaLost as error:
        return str(error)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
