"""New weights, and how a replica takes them while its requests carry on."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import aiohttp
import msgspec

from rollout_farm.engines import wire
from rollout_farm.engines.checkpoints import OriginalModel, check_adapter, read_checkpoint
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError, Failure, describe

T = TypeVar("T")

_ADAPTER_NAME = re.compile(r"rollout-farm-v(\d+)")
OLD_ADAPTERS_KEPT = 2
"""Earlier adapters stay loaded for proxies that have not yet heard of the newest."""
_UNFINISHED = "unfinished-update"
_RESUME_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Weights:
    version: int
    kind: Literal["checkpoint", "lora", "nccl"] = "checkpoint"
    path: str = ""
    """The folder that the trainer named."""
    transfer: dict[str, Any] = field(default_factory=dict, compare=False)
    """For "nccl": vLLM's `update_info`, and its `init_info` when this replica has yet to join the trainer's group."""
    offer: int = 0
    """Its number in the run. It tells weights apart that have one version, as after a rollback."""
    in_bucket: bool = False
    """Whether the offer has a copy of the files. If not, every replica's node must see `path`."""
    fetched_to: str = field(default="", compare=False)
    """Where one replica's node has put that copy."""
    must_be_whole: bool = field(default=False, compare=False)
    """For "nccl": the replica has missed an update, so this one may leave no tensor out."""

    @property
    def folder(self) -> str:
        return self.fetched_to or str(Path(self.path).absolute())


@dataclass(frozen=True, slots=True)
class Policy:
    """The weights that calls ask for. Nothing that is cached under one version is used under another."""

    version: int = 0
    adapter: str | None = None


def policy_of(weights: Weights) -> Policy:
    # vLLM's caches know an adapter by its name, so each version gets its own.
    return Policy(weights.version, f"rollout-farm-v{weights.version}" if weights.kind == "lora" else None)


def check_weights(weights: Weights, model: Model) -> None:
    """Raises ConfigError if `weights` do not fit the model, as far as this node has its files. Blocks on the disk."""
    if not model.yields_tokens:
        raise ConfigError(f"the {model.engine!r} engine cannot take weights")
    if type(weights.version) is not int or weights.version < 0:
        raise ConfigError(f"a version is a whole number from 0, not {weights.version!r}")
    if weights.kind not in ("checkpoint", "lora", "nccl"):
        raise ConfigError(f"the kind of weights is 'checkpoint', 'lora' or 'nccl', not {weights.kind!r}")
    base = OriginalModel.find(model)
    if weights.kind == "nccl":
        _check_transfer(weights, model, base)
        return
    if weights.in_bucket and not (weights.fetched_to or model.base_url):
        return
    try:
        _check_folder(weights, model, base)
    except OSError as error:  # The offer stays in the run, so it would end every later command too.
        raise ConfigError(f"cannot read {str(weights.path)!r:.300}: {error.strerror}") from None


def _check_folder(weights: Weights, model: Model, base: OriginalModel | None) -> None:
    folder = Path(weights.folder)
    if not weights.path or not folder.is_dir():
        raise ConfigError(f"{str(weights.path)!r} is not a folder")
    if weights.kind == "checkpoint":
        shapes = read_checkpoint(folder)
        if base := base or OriginalModel.described_in(folder):
            base.compare(shapes, folder)
    elif not (model.lora or model.base_url):
        raise ConfigError("replicas take LoRA adapters only with model.lora = true")
    else:
        check_adapter(folder, base, model.plugin.max_lora_rank)


def _check_transfer(weights: Weights, model: Model, base: OriginalModel | None) -> None:
    if not model.plugin.takes_nccl_weights:
        raise ConfigError("weights by NCCL need the 'vllm' engine, with --weight-transfer-config in model.args")
    try:
        info = weights.transfer["update_info"]
        shapes = {
            name: tuple(shape)
            for name, shape, _ in zip(info["names"], info["shapes"], info["dtype_names"], strict=True)
        }
    except (KeyError, TypeError, ValueError):
        raise ConfigError("transfer needs update_info, with names, dtype_names and shapes of equal length") from None
    joining, replicas = weights.transfer.get("init_info"), len(model.base_url) or model.replicas
    each = joining if isinstance(joining, list) and len(joining) == replicas else [joining]
    if not all(one is None or (isinstance(one, dict) and type(one.get("rank_offset", 1)) is int) for one in each):
        raise ConfigError(
            f"transfer.init_info should be a list of {replicas}: vLLM's init_info, or None, for each replica"
        )
    if weights.must_be_whole and not (base and base.shapes):
        raise ConfigError(
            "a replica that missed an update needs a checkpoint, as the model's tensors are not known here"
        )
    if base:
        base.compare(shapes, "transfer.update_info", whole=weights.must_be_whole)


async def update_replica(
    url: str, weights: Weights, model: Model, api_key: str | None, http: aiohttp.ClientSession
) -> None:
    """Call `check_weights` first. After a Failure, restart the replica: a failed load can leave vLLM half changed."""
    admin = _ReplicaAdmin(wire.root_url(url), weights.version, api_key, http)
    try:
        async with asyncio.timeout(model.start_timeout):
            await (_add_adapter if weights.kind == "lora" else _replace_weights)(admin, weights)
    except TimeoutError:
        raise admin.failure(f"{admin.stuck} took over {model.start_timeout:g} s (model.start_timeout)") from None


@dataclass(slots=True)
class _ReplicaAdmin:
    """Calls the routes by which one replica takes one version of the weights."""

    url: str
    version: int
    api_key: str | None
    http: aiohttp.ClientSession
    stuck: str | None = None
    """The route that had not answered when the update timed out."""

    async def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> bytes:
        try:
            async with self.http.request(
                method,
                self.url + path,
                json=body,
                headers=wire.authorization(self.api_key),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
                allow_redirects=False,
            ) as response:
                content = await response.read()
            if response.status == 200:
                return content
        except (aiohttp.ClientError, OSError) as error:
            raise self.failure(f"{path} failed: {describe(error)}") from None
        except asyncio.CancelledError:
            self.stuck = self.stuck or path
            raise
        hint = " (vLLM has this route only if started as docs/engines.md says)" if response.status == 404 else ""
        raise self.failure(f"{path} answered {response.status}: {wire.error_message(content)}{hint}")

    async def get(self, path: str, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(await self.call("GET", path), type=shape)
        except (ValueError, RecursionError) as error:
            raise self.failure(f"{path} does not answer as vLLM does: {error}") from None

    async def adapters(self) -> dict[int, str]:
        names = (_ADAPTER_NAME.fullmatch(card.id) for card in (await self.get("/v1/models", wire.Cards)).data)
        return {int(name[1]): name[0] for name in names if name}

    def failure(self, reason: str) -> Failure:
        return Failure("engine", f"{self.url} did not take version {self.version} of the weights: {reason}")


@asynccontextmanager
async def _paused(admin: _ReplicaAdmin) -> AsyncIterator[None]:
    """Requests in flight stay queued. Their cache is dropped with the rest, and computed again afterwards."""
    try:
        await admin.call("POST", "/pause?mode=keep&clear_cache=true")
        yield
        await admin.call("POST", "/resume")
    except BaseException:
        with suppress(Failure, TimeoutError):
            await asyncio.wait_for(admin.call("POST", "/resume"), _RESUME_SECONDS)
        raise


async def _replace_weights(admin: _ReplicaAdmin, weights: Weights) -> None:
    label = str(weights.version)
    async with _paused(admin):
        # Should the load fail, this label marks whatever the replica then samples as defective.
        await admin.call("POST", "/update_weight_version", {"new_version": _UNFINISHED})
        if weights.kind == "checkpoint":
            kwargs = {"weights_path": weights.folder}
            await admin.call("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": kwargs})
        else:
            if "init_info" in weights.transfer:
                await admin.call("POST", "/init_weight_transfer_engine", {"init_info": weights.transfer["init_info"]})
            await admin.call("POST", "/start_weight_update")
            await admin.call("POST", "/update_weights", {"update_info": weights.transfer["update_info"]})
            await admin.call("POST", "/finish_weight_update", {})
        await admin.call("POST", "/update_weight_version", {"new_version": label})
    if (held := (await admin.get("/weight_info", wire.WeightInfo)).weight_version) != label:
        raise admin.failure(f"it reports version {held!r}")


async def _add_adapter(admin: _ReplicaAdmin, weights: Weights) -> None:
    name = {"lora_name": policy_of(weights).adapter}
    adapter = {**name, "lora_path": weights.folder}
    if weights.version not in await admin.adapters():
        await admin.call("POST", "/v1/load_lora_adapter", adapter)
    else:
        # A server that outlives a run may hold an earlier run's adapter, and its cache, under this name.
        async with _paused(admin):
            await admin.call("POST", "/v1/unload_lora_adapter", name)
            await admin.call("POST", "/v1/load_lora_adapter", adapter)
    held = await admin.adapters()
    if weights.version not in held:
        raise admin.failure("it does not list the adapter")
    for version in sorted(each for each in held if each < weights.version)[:-OLD_ADAPTERS_KEPT]:
        await admin.call("POST", "/v1/unload_lora_adapter", {"lora_name": held[version]})
