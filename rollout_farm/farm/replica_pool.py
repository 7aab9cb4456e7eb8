"""Keeps one model's replicas running and on the current weights. A replica serves only once it has them."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

import aiohttp

from rollout_farm.engines import retrying
from rollout_farm.engines.inspection import inspect_server
from rollout_farm.engines.load import Load, read_load
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Policy, Weights, policy_of, update_replica
from rollout_farm.errors import ConfigError, Failure, FarmError, RunError, describe
from rollout_farm.farm.proxy_host import EngineAccess
from rollout_farm.farm.scheduler.capacity import reading_seconds

_FAILED_STARTS = 5
_RECONNECT_SECONDS = 2
_NO_LOAD_RETRY_SECONDS = 15
"""How long to wait before asking again, when a replica has not reported its load."""


class ReplicaLost(Exception):
    """The actor that held a replica has died. That says nothing about the model or its config."""


@dataclass(eq=False, slots=True)
class RunningReplica:
    index: int
    url: str
    update: Callable[[Weights], Awaitable[None]]
    watch: Callable[[], Awaitable[str]]
    unusable: asyncio.Future[str] = field(default_factory=asyncio.Future)
    """Done, with the reason, once an update has failed on it or it has gone."""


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
    ) -> None:
        self._model, self._role, self._launch, self._http = model, role, launch, http
        self._changed, self._say = changed, say
        self._api_key = model.api_key() if model.base_url else secrets.token_urlsafe(24).replace("-", "x")
        self._weights: list[Weights] = []
        for each in weights:
            self._set_weights(each)
        self._window: int | None = None
        self._may_be_cpu = False
        self._last_loss_at = time.monotonic()
        """When a replica last went out of service."""
        self._serving: list[RunningReplica] = []
        self._awaiting_checkpoint: list[RunningReplica] = []
        """Replicas that restarted after weights came by NCCL, which cannot be sent again."""
        self._updating = asyncio.Lock()
        self.loads: dict[str, Load] = {}
        """The readings that nobody has taken yet, by URL. Only the policy's replicas are read."""

    @property
    def access(self) -> EngineAccess | None:
        """What a proxy needs to call the model. None until a first replica has reported its context window."""
        if self._model.yields_tokens and self._window is None:
            return None
        policy = policy_of(self._weights[-1]) if self._weights else Policy()
        return EngineAccess(self._api_key, self._window, tuple(replica.url for replica in self._serving), policy)

    @property
    def context_window(self) -> int:
        return self._window or 1

    @property
    def serving(self) -> bool:
        return bool(self._serving) or not self._model.yields_tokens

    @property
    def awaits_checkpoint(self) -> bool:
        """Whether nothing can be served until the trainer sends one."""
        return bool(self._awaiting_checkpoint) and not (self._serving or self._updating.locked())

    async def run(self) -> None:
        """Keep the replicas running until cancelled. Raises if the model cannot be served at all."""
        count = (len(self._model.base_url) or self._model.replicas) if self._model.yields_tokens else 0
        async with asyncio.TaskGroup() as group:
            for index in range(count):
                group.create_task(self._supervise(index))

    async def update(self, weights: Weights) -> str | None:
        """Move every replica to `weights`. If none takes them, the old ones stay, and the reason comes back."""
        if refusal := self._refusal_of([weights]):
            return refusal
        refusal = await self._update(weights)
        if refusal is None or weights.kind == "nccl":
            return refusal
        # The replicas may have died of something else just then, so the weights get one more try.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._model.start_timeout):
                while not (self._serving or self._awaiting_checkpoint):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        return await self._update(weights) if self._serving or self._awaiting_checkpoint else refusal

    def _refusal_of(self, weights: Sequence[Weights]) -> str | None:
        """Our own replicas keep calls with and without an adapter apart on a CPU. Nothing does on another's server."""
        if self._model.base_url and self._may_be_cpu and any(each.kind == "lora" for each in weights):
            return (
                "vLLM on a CPU gives an adapter to calls that ask for none, so a server in base_url takes adapters "
                "only if it runs on another device, with VLLM_SERVER_DEV_MODE=1 to say so; let the farm start vLLM"
            )
        return None

    async def _update(self, weights: Weights) -> str | None:
        async with self._updating:
            replicas = self._serving + (self._awaiting_checkpoint if weights.kind == "checkpoint" else [])
            errors = await asyncio.gather(*(self._send_weights(replica, [weights]) for replica in replicas))
            taken = [replica for replica, error in zip(replicas, errors, strict=True) if error is None]
            if taken or not replicas:
                self._set_weights(weights)
            self._serving = [replica for replica in taken if not replica.unusable.done()]
            self._awaiting_checkpoint = [replica for replica in self._awaiting_checkpoint if replica not in replicas]
            self._changed()
            return None if taken or not replicas else errors[0]

    def _set_weights(self, weights: Weights) -> None:
        """Keep `weights` for replicas that start later. An adapter needs the last full weights under it too."""
        base = [each for each in self._weights if each.kind != "lora"] if weights.kind == "lora" else []
        self._weights = [*base, weights]

    async def _send_weights(self, replica: RunningReplica, weights: Sequence[Weights]) -> str | None:
        try:
            for each in weights:
                await replica.update(_for_replica(each, replica.index, self._model))
        except (Failure, ReplicaLost) as error:
            if not replica.unusable.done():
                replica.unusable.set_result(_reason(error))
            return _reason(error)
        return None

    async def _supervise(self, index: int) -> None:
        failed_starts, reported = 0, ""
        while True:
            launch = self._attached(index) if self._model.base_url else self._launch(index, self._api_key)
            try:
                async with launch as replica, self._in_service(replica):
                    failed_starts, reported = 0, ""
                    reason = await first_reason(
                        [replica.watch(), self._keep_reading_load(replica.url), asyncio.shield(replica.unusable)]
                    )
            except (FarmError, ReplicaLost) as error:
                failed_starts, reason = failed_starts + 1, _reason(error)
                # What stops the first replica from starting is in the config, and will stop every other.
                if self._window is None and isinstance(error, FarmError):
                    raise (error if isinstance(error, ConfigError) else RunError(reason)) from None
                if not self._serving and (last := self._why_give_up(failed_starts)):
                    raise RunError(f"no replica is left, and {last}: {reason}") from None
            if not self._model.base_url:
                self._say(f"replica {index} is out of service, and will be started again: {reason}")
            elif reason != reported:
                self._say(f"server {index} is out of service, and will be used again when it is back: {reason}")
            reported = reason
            await asyncio.sleep(min(2**failed_starts - 1, _RECONNECT_SECONDS if self._model.base_url else 60))

    def _why_give_up(self, failed_starts: int) -> str | None:
        if not self._model.base_url:
            return f"{failed_starts} restarts have failed" if failed_starts >= _FAILED_STARTS else None
        seconds = min(retrying.OUTAGE_SECONDS, self._model.timeout)
        return f"none came back in {seconds:g} s" if time.monotonic() - self._last_loss_at >= seconds else None

    async def _read_load(self, url: str) -> Load | None:
        return await read_load(url, self._api_key, self._http) if self._role == "policy" else None

    async def _keep_reading_load(self, url: str) -> str:
        """Read the replica's load until cancelled."""
        while True:
            load = await self._read_load(url)
            # The queue of a replica that is paused for new weights says nothing of its load.
            if load and not self._updating.locked():
                self.loads[url] = load
            await asyncio.sleep(reading_seconds(len(self._serving)) if load else _NO_LOAD_RETRY_SECONDS)

    @asynccontextmanager
    async def _in_service(self, replica: RunningReplica) -> AsyncIterator[None]:
        server = await inspect_server(replica.url, self._model, self._api_key, self._http)
        self._may_be_cpu |= server.may_be_cpu
        load = await self._read_load(replica.url)
        async with self._updating:
            if all(weights.kind == "lora" for weights in self._weights):
                server.refuse_trained(replica.url)
            if refusal := self._refusal_of(self._weights):
                raise ConfigError(refusal)
            if any(weights.kind == "nccl" for weights in self._weights):
                self._say(f"replica {replica.index} missed weights sent by NCCL; it will serve after a checkpoint")
                self._awaiting_checkpoint.append(replica)
            elif error := await self._send_weights(replica, self._weights):
                raise RunError(error)
            else:
                self._serving.append(replica)
        self._window = min(server.context_window, self._window or server.context_window)
        self.loads |= {replica.url: load} if load else {}
        self._changed()
        try:
            yield
        finally:
            self._last_loss_at = time.monotonic()
            if not replica.unusable.done():
                replica.unusable.set_result("it has gone")
            self._serving = [other for other in self._serving if other is not replica]
            self._awaiting_checkpoint = [other for other in self._awaiting_checkpoint if other is not replica]
            self._changed()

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


def _for_replica(weights: Weights, index: int, model: Model) -> Weights:
    """In the trainer's NCCL group, each replica's ranks follow those of the replica before it."""
    if not (joining := weights.transfer.get("init_info")):
        return weights
    offset = joining.get("rank_offset", 1) + index * model.tensor_parallel * model.pipeline_parallel
    return replace(weights, transfer=weights.transfer | {"init_info": joining | {"rank_offset": offset}})


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, ReplicaLost) else describe(error)


async def first_reason(reasons: Sequence[Awaitable[str]]) -> str:
    tasks = [asyncio.ensure_future(reason) for reason in reasons]
    try:
        return await next(asyncio.as_completed(tasks))
    except ReplicaLost as error:
        return str(error)
    finally:
        for task in tasks:
            task.cancel()
